"""Uses each front end, with files and a loading process, in the current folder. It runs anywhere.

With `--like-windows`, Abele's modules outside `base.system` see none of POSIX's own names, no
process can fork, and reading or writing text in the locale's encoding is an error.
"""

import builtins
import copy
import importlib
import multiprocessing
import os
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import torch

OURS = ("abele", "abele_tools", "poptorch", "popart", "popdist")
ABSENT = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios"}
# The beginnings of names.
PARTLY_ABSENT = {
    "os": "fork register_at_fork killpg getuid geteuid getpgid setsid sched_ nice pread pwrite "
    "posix_ fchmod uname sysconf mkfifo O_NOFOLLOW O_NONBLOCK O_CLOEXEC",
    "signal": "SIGHUP SIGALRM SIGUSR SIGCHLD SIGKILL SIGPIPE SIGQUIT alarm pthread_ setitimer",
    "mmap": "MAP_ MADV_ PROT_",
}


def take_posix_away():
    usual = builtins.__import__

    def limited(name, scope=None, *others, **options):
        importer = (scope or {}).get("__name__", "")
        module = usual(name, scope, *others, **options)
        if importer.partition(".")[0] not in OURS or importer.startswith("abele.base.system"):
            return module
        if name in ABSENT:
            raise ModuleNotFoundError(f"No module named {name!r}")
        if name not in PARTLY_ABSENT:
            return module
        absent = tuple(PARTLY_ABSENT[name].split())
        kept = {key: item for key, item in vars(module).items() if not key.startswith(absent)}
        return types.SimpleNamespace(**kept)

    builtins.__import__ = limited
    for name in (*OURS, "abele.integrations.frameworks", "abele_tools.cli", "abele_tools.poprun"):
        importlib.import_module(name)
    builtins.__import__ = usual
    multiprocessing.get_all_start_methods = lambda: ["spawn"]
    os.fork = None
    warnings.filterwarnings("error", category=EncodingWarning, module="|".join(OURS))
    warnings.filterwarnings("ignore", category=EncodingWarning, module="abele.base.system")


if "--like-windows" in sys.argv:
    take_posix_away()

import abele  # noqa: E402
import popart  # noqa: E402
import poptorch  # noqa: E402

FOLDER = Path("földer 字")


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return torch.nn.functional.cross_entropy(super().forward(x), labels)


def updater(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def update(x, labels):
        optimizer.zero_grad()
        model(x, labels).backward()
        optimizer.step()

    return update


def through_the_decorator(model, batches):
    update = abele.compile(updater(model), strict=True)
    for batch in batches:
        update(*batch)
    assert abele.explain(update).compiled_calls == len(batches) - 2
    return model.weight


def through_poptorch(model, batches):
    options = poptorch.Options().deviceIterations(2).enableExecutableCaching(str(FOLDER / "cache"))
    options.enableProfiling(str(FOLDER / "profile"))
    dataset = torch.utils.data.TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
    first, second, third = poptorch.DataLoader(
        options,
        dataset,
        batch_size=len(batches[0][0]),
        mode=poptorch.DataLoaderMode.Async,
        async_options={"sharing_strategy": poptorch.SharingStrategy.Fork},
    )
    trainer = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 0.1))
    for batch in (first, second):  # The second file takes the place of the first.
        trainer(*batch)
        trainer.save(str(FOLDER / "model"))
    trainer.destroy()
    loaded = poptorch.load(str(FOLDER / "model"))
    loaded(*third)
    assert loaded._executable.session.backend == os.environ["ABELE_BACKEND"]
    assert any((FOLDER / "cache").iterdir()) and any((FOLDER / "profile").rglob("*.html"))
    return loaded.model.weight


def through_popart(model, batches):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", list(batches[0][0].shape), "x")
    labels = builder.addInputTensor("INT32", list(batches[0][1].shape), "labels")
    weights = [builder.addInitializedInputTensor(p.detach().numpy()) for p in model.parameters()]
    scores = builder.aiOnnx.softmax([builder.aiOnnx.gemm([x, *weights], transB=1)])
    loss = builder.aiGraphcore.nllloss([scores, labels])
    builder.saveInitializersExternally(weights, str(FOLDER.absolute() / "weights"))
    device = popart.DeviceManager().acquireAvailableDevice(1)
    flow, optimizer = popart.DataFlow(len(batches), [loss]), popart.ConstSGD(0.1)
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, optimizer, device)
    session.prepareDevice()
    session.weightsFromHost()
    data, classes = (np.stack(parts) for parts in zip(*batches, strict=True))
    inputs = {x: data, labels: classes.astype(np.int32)}
    session.run(popart.PyStepIO(inputs, session.initAnchorArrays()))
    session.modelToHost(str(FOLDER / "model.onnx"))
    stored = np.fromfile(FOLDER / "weights", np.float32, model.weight.numel())
    return torch.from_numpy(stored).view_as(model.weight)


def main():
    torch.manual_seed(0)
    FOLDER.mkdir()
    model, batches = Model(9, 4), [(torch.randn(5, 9), torch.randint(4, (5,))) for _ in range(6)]
    update = updater(eager := copy.deepcopy(model))
    for batch in batches:
        update(*batch)
    for trained in (through_the_decorator, through_poptorch, through_popart):
        torch.testing.assert_close(trained(copy.deepcopy(model), batches), eager.weight)
        print(trained.__name__)


if __name__ == "__main__":
    main()
