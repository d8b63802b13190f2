"""The paths under which exports and saved models name the classes that they pickled."""

from abele.base.moved import keep_paths

keep_paths(
    {
        "abele.optim": "abele.step.optim",
        "poptorch._arguments": "poptorch._trace.arguments",
        "poptorch._blocks": "poptorch.ops._blocks",
        "poptorch._grouping": "poptorch._trace.grouping",
        "poptorch._multi_conv": "poptorch.ops._multi_conv",
        "poptorch._optimizer_reader": "poptorch._optimizer.reader",
        "poptorch._option_groups": "poptorch._config.option_groups",
        "poptorch._option_store": "poptorch._config.option_store",
        "poptorch._strategies": "poptorch._config.strategies",
        "poptorch._variables": "poptorch._trace.variables",
    }
)
