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
from tallies import ArtTally
from torch import nn

import popart
import poptorch
from abele.base import atomic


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


def test_popart_refuses_the_variables_of_another_model(training, model_for, tmp_path):
    ArtTally(1, 1, 1).session.saveVariables(tmp_path / "saved")
    with pytest.raises(popart.popart_exception, match=r"another model.*lacks \['b'\]"):
        training(model_for()).session.loadExecutable(tmp_path / "saved")


def test_popart_names_the_moments_that_a_checkpoint_lacks(training, model_for, tmp_path, capsys):
    training(model_for()).session.modelToHost(path := tmp_path / "saved.onnx")
    training(path)
    assert not capsys.readouterr().err
    model = onnx.load(path)
    next(each for each in model.graph.initializer if each.name == "Accl2___w").name = "Accl___w"
    training(model)
    assert "afresh: ['Accl2___w']. These are not used: ['Accl___w']" in capsys.readouterr().err


def test_saving_over_the_source_keeps_its_external_constants(training, model_for, tmp_path):
    model, path = model_for(13), tmp_path / "model.onnx"
    bias = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(model.graph.initializer.pop()))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["b"], value=bias))
    weight = onnx.numpy_helper.to_array(model.graph.initializer.pop())
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    everything = {"size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, location="model.onnx.data", **everything)
    running = training(path)
    for _ in range(2):
        running.run()
        running.session.modelToHost(path)
    saved = onnx.load(path).graph.node[0].attribute[0].t
    assert onnx.numpy_helper.to_array(saved).tolist() == [0.5, -0.5]


@pytest.fixture
def snapshot(model_for, tmp_path):
    """Makes a model whose files are links into a store, as in Hugging Face's cache."""

    def make(opset=11):
        for name in ("snapshot", "blobs"):
            (tmp_path / name).mkdir()
        path = split(model_for(opset), tmp_path / "snapshot")
        for number, link in enumerate(sorted(path.parent.iterdir())):
            link.rename(tmp_path / "blobs" / str(number))
            link.symlink_to(f"../blobs/{number}")
        return path

    return make


@pytest.mark.parametrize("opset", [11, 13])
def test_a_model_in_a_store_trains_and_leaves_the_store_alone(opset, snapshot, training, tmp_path):
    path = snapshot(opset)
    before, first = contents(tmp_path / "blobs"), training(popart.Builder(path).getModelProto())
    first.run()
    first.session.modelToHost(saved := path.with_name("trained.onnx"))
    assert contents(tmp_path / "blobs") == before
    second = training(saved)
    second.session.setRandomSeed(first.session.getRandomSeed())
    assert second.run() == first.run()


@pytest.mark.parametrize("moved", ["0", "1"], ids=["model", "data"])
def test_a_link_reaches_no_further_than_the_models_own_store(moved, snapshot, tmp_path):
    path, blob = snapshot(), tmp_path / "blobs" / moved
    (tmp_path / "elsewhere").mkdir()
    blob.symlink_to(blob.rename(tmp_path / "elsewhere" / moved))
    with pytest.raises(popart.popart_exception, match="outside the model's folder"):
        popart.Builder(path)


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


def test_the_contents_and_then_the_name_reach_the_disk(tmp_path, monkeypatch):
    path, synced = tmp_path / "saved", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    with atomic.replacing(path) as file:
        file.write(b"new")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_saving_to_a_pipe_does_not_replace_it(training, model_for, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        training(model_for()).session.modelToHost(path)
        assert onnx.load_from_string(reader.read()).graph.name == "g"
    assert stat.S_ISFIFO(path.stat().st_mode)
