import numpy as np
import onnx
import pytest
from tallies import ArtTally, TorchTally

import popart


class Checkpointing:
    """A PopART session that trains `sum((dropout(x) @ w + b) ** 2)` with Adam."""

    def __init__(self, source):
        self.session = popart.TrainingSession(
            source,
            popart.DataFlow(3, ["loss"]),
            "loss",
            popart.Adam(),
            popart.DeviceManager().createCpuDevice(),
            userOptions=popart.SessionOptions(
                enableGradientAccumulation=True, accumulationFactor=2
            ),
        )
        self.session.prepareDevice()
        self.session.weightsFromHost()

    def run(self):
        anchors, x = self.session.initAnchorArrays(), np.linspace(-1, 1, 36, dtype=np.float32)
        self.session.run(popart.PyStepIO({"x": x}, anchors))
        return anchors["loss"].ravel().tolist()


@pytest.fixture(params=[TorchTally, ArtTally], ids=["poptorch", "popart"])
def tally(request):
    """Run a test once through each front end."""
    return request.param


@pytest.fixture
def training():
    return Checkpointing


@pytest.fixture
def model_for():
    """That session's model, for an opset."""
    return lambda opset=11: onnx.parser.parse_model(f"""
        <ir_version: 7, opset_import: ["" : {opset}]>
        g (float[2, 3] x) => (float loss)
        <float[3, 2] w = {{-1, -0.6, -0.2, 0.2, 0.6, 1}}, float[2] b = {{0.5, -0.5}}> {{
            kept = Dropout(x)
            product = MatMul(kept, w)
            y = Add(product, b)
            loss = ReduceSumSquare <keepdims = 0> (y)
        }}""")
