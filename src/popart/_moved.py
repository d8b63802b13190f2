"""The paths under which programs import, and pickles name, the public classes."""

from abele.base.moved import keep_paths

keep_paths(
    {
        "popart.builder": "popart._model.builder",
        "popart.dataflow": "popart._config.dataflow",
        "popart.devices": "popart._config.devices",
        "popart.graphcore": "popart._model.graphcore",
        "popart.numerics": "popart._model.numerics",
        "popart.opsets": "popart._model.opsets",
        "popart.optimizers": "popart._config.optimizers",
        "popart.options": "popart._config.options",
        "popart.patterns": "popart._config.patterns",
        "popart.session": "popart._session.session",
        "popart.stepio": "popart._io.stepio",
        "popart.supported": "popart._model.supported",
        "popart.transformer": "popart._model.transformer",
        "popart.tuning": "popart._config.tuning",
    }
)
