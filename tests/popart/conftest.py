import numpy as np
import pytest

import popart


class Running:
    """A prepared session, with short ways to run it and to read its weights."""

    def __init__(self, model, anchors, loss, optimizer, batches, ipus, keywords, options):
        settings = popart.SessionOptions()
        settings.enableReplicatedGraphs = "replicatedGraphCount" in options
        settings.enableGradientAccumulation = "accumulationFactor" in options
        for name, value in options.items():
            setattr(settings, name, value)
        count = ipus or options.get("replicatedGraphCount", 1)
        arguments = keywords | {
            "fnModel": model.getModelProto() if isinstance(model, popart.Builder) else model,
            "dataFlow": popart.DataFlow(batches, anchors),
            "deviceInfo": popart.DeviceManager().createIpuModelDevice({"numIPUs": count}),
            "userOptions": settings,
        }
        if loss is None:
            self.session = popart.InferenceSession(**arguments)
        else:
            optimizer = optimizer or popart.ConstSGD(0.1)
            self.session = popart.TrainingSession(loss=loss, optimizer=optimizer, **arguments)
        self.session.prepareDevice()
        self.session.weightsFromHost()

    def run(self, inputs=None):
        anchors = self.session.initAnchorArrays()
        self.session.run(popart.PyStepIO(inputs or {}, anchors))
        return anchors

    def weight(self, id, copies=()):
        info = self.session.getInfo(id)
        array = np.empty([*copies, *info.shape()], info.data_type_lcase())
        self.session.weightsToHost()
        self.session.readWeights(popart.PyWeightsIO({id: array}))
        return array


@pytest.fixture
def start():
    def make(
        model, anchors=(), loss=None, optimizer=None, batches=1, ipus=0, keywords=None, **options
    ):
        return Running(model, anchors, loss, optimizer, batches, ipus, keywords or {}, options)

    return make


@pytest.fixture
def normal():
    """Seeded float32 data of a shape."""
    random = np.random.default_rng(0)
    return lambda *shape: random.normal(size=shape).astype(np.float32)


@pytest.fixture
def linear(normal):
    """A builder for `loss = sum((x @ w) ** 2)` with x of shape (2, 3), and the first value of w."""

    def make(dtype=np.float32, opset=10, dropout=False):
        builder = popart.Builder(opsets={"ai.onnx": opset})
        first = np.linspace(-1, 1, 6).reshape(3, 2).astype(dtype)
        x = builder.addInputTensor(np.dtype(dtype), [2, 3], "x")
        w = builder.addInitializedInputTensor(first, "w")
        if dropout:
            [x] = builder.aiOnnx.dropout([x], 1, 0.5)
        y = builder.aiOnnx.matmul([x, w])
        loss = builder.aiOnnx.reducesumsquare([y], keepdims=0)
        builder.addOutputTensor(y)
        assert (y, loss) == ("MatMul:0", "ReduceSumSquare:0")
        return builder, first

    return make
