"""What has been trained can be read, saved and resumed, and a failed save costs nothing."""

import io
import os
import pickle
import resource
import signal
import stat
from contextlib import contextmanager

import onnx
import pytest
import safetensors.torch
import torch
from reference import PlainLoop, options_for
from regressor import Regressor, assert_equal, batch
from torch import nn

import popart
import poptorch
from abele import atomic


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return (nn.functional.mse_loss(self.second(self.first(x)) * self.gain, x),)


class WithoutAbele(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.partition(".")[0] not in ("abele", "poptorch", "popart")
        return Tied if name == "Tied" else super().find_class(module, name)


def by_pickle(model, path):
    twin = WithoutAbele(io.BytesIO(pickle.dumps(model))).load()
    assert type(twin) is Tied
    return twin


def by_safetensors(model, path):
    safetensors.torch.save_model(model, path)
    assert len(safetensors.torch.load_file(path)) == 4
    safetensors.torch.load_model(twin := Tied(), path)
    return twin


@pytest.mark.parametrize("dropped", [False, True])
@pytest.mark.parametrize("copied", [by_pickle, by_safetensors])
def test_files_have_the_trained_weights_and_their_ties(copied, dropped, backend, tmp_path):
    model, x = Tied(), torch.randn(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    plain, trainer = PlainLoop(model, optimizer), poptorch.trainingModel(model, None, optimizer)
    assert trainer.gain == 1
    trainer(x)
    plain(x)
    if dropped:
        del trainer
    twin = copied(model, str(tmp_path / "weights"))
    assert twin.first.weight is twin.second.weight
    torch.testing.assert_close(twin.state_dict(), plain.model.state_dict())


def regression(seed=None):
    model, options = Regressor(dropout=0.3, norm=True), options_for(2, 2)
    optimizer = poptorch.optim.AdamW(model.parameters(), 0.01)
    return poptorch.trainingModel(model, options.randomSeed(seed) if seed else options, optimizer)


def test_a_seeded_run_has_the_same_bits_every_time(backend, training, model_for):
    def history():
        torch.manual_seed(0)
        trainer, running = regression(seed=3), training(model_for())
        running.session.setRandomSeed(3)
        results = [(trainer(*batch(16)), running.run()) for _ in range(3)]
        return results, trainer.state_dict()

    assert_equal(history(), history())


@pytest.mark.parametrize("external", [False, True])
def test_popart_resumes_exactly_after_its_session_has_gone(
    external, backend, training, model_for, tmp_path
):
    path = tmp_path / "mon modèle.onnx"
    first = training(split(model_for(), tmp_path) if external else model_for())
    first.run()
    first.session.modelToHost(path)
    seed, expected = first.session.getRandomSeed(), [first.run(), first.run()]
    del first
    second = training(path)
    second.session.setRandomSeed(seed)
    assert [second.run(), second.run()] == expected


def split(model, folder):
    """A file of `model` in which w is external, and b is not."""
    builder = popart.Builder(model.SerializeToString())
    builder.saveInitializersExternally(["w"], folder / "weights")
    builder.saveModelProto(folder / "start.onnx")
    return folder / "start.onnx"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextmanager
def room_for(size):
    """Writing any file beyond `size` bytes fails, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_spares_the_export_and_the_executor(backend, tmp_path):
    trainer, data, path = regression(), batch(16), tmp_path / "model.poptorch"
    trainer.compileAndExport(path, *data)
    before = contents(tmp_path)
    trainer(*data)
    with pytest.raises(poptorch.Error, match="Cannot write"), room_for(path.stat().st_size // 2):
        trainer.save(path)
    assert contents(tmp_path) == before
    trainer.save(path)
    assert_equal(poptorch.load(path)(*data), trainer(*data))


@pytest.mark.parametrize("opset", [11, 13])
def test_a_full_disk_never_pairs_new_data_with_an_old_model(opset, training, model_for, tmp_path):
    running, path = training(split(model_for(opset), tmp_path)), tmp_path / "saved.onnx"
    running.session.modelToHost(path)
    before = contents(tmp_path)
    running.run()
    room = path.stat().st_size // 2
    assert all(len(data) < room for name, data in before.items() if not name.endswith("onnx"))
    with pytest.raises(popart.popart_exception, match="Cannot write"), room_for(room):
        running.session.modelToHost(path)
    assert contents(tmp_path) == before


def killed_while(save):
    """Run `save` in a child, which is killed when it has written a part of a file."""
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            with room_for(200):
                save()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("front", ["poptorch", "popart"])
def test_a_killed_save_spares_the_old_file_and_the_next_tidies_up(
    front, training, model_for, tmp_path
):
    if front == "poptorch":
        (trainer := regression()).compile(*batch(16))
    save = trainer.save if front == "poptorch" else training(model_for()).session.modelToHost
    path = tmp_path / "saved"
    path.write_bytes(b"old")
    killed_while(lambda: save(path))
    assert path.read_bytes() == b"old" and len(contents(tmp_path)) == 2
    save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_tidying_spares_a_save_that_is_going_on(tmp_path):
    with atomic.replacing(path := tmp_path / "saved") as slow:
        slow.write(b"slow")
        slow.flush()
        with atomic.replacing(path) as quick:
            quick.write(b"quick")
    assert contents(tmp_path) == {"saved": b"slow"}


def test_saving_to_a_pipe_does_not_replace_it(training, model_for, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        training(model_for()).session.modelToHost(path)
        assert onnx.load_from_string(reader.read()).graph.name == "g"
    assert stat.S_ISFIFO(path.stat().st_mode)
