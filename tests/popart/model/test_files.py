import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import popart
from popart._model import files

TEXT = """<ir_version: 10, opset_import: ["": 18, "local": 1]>
g (float[2] x) => (float[2] y) { a = local.F(x) y = Add(a, sparse) }
<domain: "local", opset_import: ["": 18]>
F <given: tensor = float[2] {0, 0}> (a) => (b) {
    k = Constant<value = float[2] {0, 0}>()
    default = Constant<value: tensor = @given>()
    yes = Constant<value = bool {1}>()
    nested = If(yes) <
        then_branch = t () => (float[2] r) { r = Constant<value = float[2] {0, 0}>() },
        else_branch = e () => (float[2] r) { r = Identity(a) }>
    b = Sum(a, k, default, nested)
}"""


def save(folder, number):
    """A model that adds `number` four times, each time from another kind of external tensor."""
    model = parser.parse_model(TEXT)
    function = model.functions[0]
    values = numpy_helper.from_array(np.zeros(2, "f"), "sparse")
    places = numpy_helper.from_array(np.arange(2))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2]))
    for tensor in (
        function.node[0].attribute[0].t,
        function.attribute_proto[0].t,
        function.node[3].attribute[0].g.node[0].attribute[0].t,
        model.graph.sparse_initializer[0].values,
    ):
        files.make_external(tensor, "m.data", 0)
    folder.mkdir()
    np.full(2, number, "f").tofile(folder / "m.data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def infer(path):
    device = popart.DeviceManager().createCpuDevice()
    session = popart.InferenceSession(str(path), popart.DataFlow(1, ["y"]), device)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"x": np.zeros(2, "f")}, anchors))
    return session, anchors["y"].tolist()


def test_all_external_data_comes_from_the_models_folder(tmp_path, monkeypatch):
    wanted, other = save(tmp_path / "wanted", 1), save(tmp_path / "other", 7)
    monkeypatch.chdir(other.parent)
    session, y = infer(wanted)
    assert y == [4, 4]
    session.modelToHost(str(tmp_path / "other" / "copy.onnx"))
    (wanted.parent / "m.data").unlink()
    assert infer(other.parent / "copy.onnx")[1] == [4, 4]


def test_a_function_cannot_read_outside_the_models_folder(tmp_path):
    path, other = save(tmp_path / "wanted", 1), save(tmp_path / "other", 7)
    model = onnx.load(path, load_external_data=False)
    files.relocate(model.functions[0].node[0].attribute[0].t, other.parent / "m.data")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(popart.popart_exception, match="outside the model's folder"):
        infer(path)
