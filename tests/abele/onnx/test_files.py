import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx_support import parse

from abele.onnx import Interpreter, ModelError, load_model, model_folder

WEIGHT = np.arange(4, dtype=np.float32)


@pytest.fixture
def model():
    model = parse("g (float[4] x) => (float[4] y) { y = Add(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    return model


@pytest.fixture
def external(model, tmp_path):
    """The path of a model whose weight is in data.bin beside it."""
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="data.bin", size_threshold=0)
    return path


def weight(source):
    return Interpreter(load_model(source), model_folder(source)).initializers["w"]


def rewrite(path, key, value):
    model = load_model(path)
    next(e for e in model.graph.initializer[0].external_data if e.key == key).value = value
    path.write_bytes(model.SerializeToString())


def test_bytes_and_paths_give_the_same_model(model, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(model, path)
    for source in (path, str(path), bytes(path), path.read_bytes(), model):
        assert load_model(source) == model


def test_every_truncation_is_refused():
    model = parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ModelError, match="Failed to load a ModelProto"):
            load_model(data[:length])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"absent\.onnx.*no such file"):
        load_model(tmp_path / "absent.onnx")


def test_an_oversized_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.onnx", "wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(ModelError, match="external data"):
        load_model(tmp_path / "huge.onnx")


def test_external_data_is_read_from_the_models_folder(external):
    assert torch.equal(weight(external), torch.from_numpy(WEIGHT))


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(external, way):
    outside = external.with_name("data.bin").rename(external.parent.parent / "data.bin")
    if way == "link":
        external.with_name("data.bin").symlink_to(outside)
    else:
        rewrite(external, "location", "../data.bin" if way == "relative" else str(outside))
    with pytest.raises(ModelError, match="outside the model's folder"):
        weight(external)


def test_a_model_in_memory_may_name_its_data_absolutely(external):
    rewrite(external, "location", str(external.with_name("data.bin")))
    assert weight(external.read_bytes()).tolist() == WEIGHT.tolist()


def test_missing_external_data(external):
    external.with_name("data.bin").unlink()
    with pytest.raises(ModelError, match=r"Unrecognised file name 'data\.bin"):
        weight(external)


def test_truncated_external_data(external):
    external.with_name("data.bin").write_bytes(b"12345")
    with pytest.raises(ModelError, match="truncated"):
        weight(external)


@pytest.mark.parametrize(("key", "value"), [("length", "999"), ("offset", "-4"), ("offset", "x")])
def test_bad_extents(external, key, value):
    rewrite(external, key, value)
    with pytest.raises(ModelError, match="takes 16 bytes"):
        weight(external)
