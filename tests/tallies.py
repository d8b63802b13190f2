"""Trainers whose whole state counts their updates, one for each front end.

With a constant gradient and no averaging, Adam lowers a weight by exactly 1 an update.
"""

import math

import numpy as np
import onnx
import torch
from reference import options_for
from torch import nn

import popart
import poptorch


def agreed(*counts):
    """How many updates there have been, on which every part of the state must agree."""
    assert len(set(counts)) == 1
    return counts[0]


class Tally(nn.Module):
    """Its weight falls by 1 an update, and its buffer counts micro-batches."""

    def __init__(self, extra, width):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.register_buffer("seen", torch.zeros(()))
        self.extra = extra

    def forward(self, x, index):
        self.seen.add_(1)
        noise = self.extra(nn.functional.dropout(x)[index])
        return noise, poptorch.identity_loss(self.weight * x, "sum")


def sort(x):
    """Sorts, and ends with an operator that native code leaves to PyTorch."""
    return torch.cat([x, -x]).sort().values.cummax(-1).values


class TorchTally:
    """`layout` is the iterations, micro-batches and replicas. Any `index` but 0 is out of range."""

    Error = Fault = poptorch.Error

    def __init__(self, *layout, width=2, extra=torch.neg, grouped=False):
        self.model, self.accumulation = Tally(extra, width), layout[1]
        self.weight = self.model.weight
        self.optimizer = poptorch.optim.Adam([self.weight], 1.0, (0.0, 0.0), eps=1e-12)
        options = options_for(*layout).broadcastBuffers(False).randomSeed(0)
        self.trainer = poptorch.trainingModel(self.model, options, self.optimizer)
        if grouped:
            own = poptorch.CommGroupType.NoGrouping, 1, poptorch.VariableRetrievalMode.OnePerGroup
            self.trainer.weight.replicaGrouping(*own)
        self.x = torch.ones(math.prod(layout))
        self.index = torch.zeros(math.prod(layout), dtype=torch.int32)
        self.trainer.compile(self.x, self.index)

    def run(self):
        self.trainer(self.x, self.index)

    def fetch(self):
        self.model.state_dict()

    def steps(self):
        return agreed(*self.optimizer.state_dict()["ipu_state"]["Step___weight"].flatten().tolist())

    def updates(self):
        return agreed(
            *(-self.weight).unique().tolist(),
            self.model.seen.item() / self.accumulation,
            self.steps(),
            [*self.trainer.rng_state, 0][1] / self.accumulation,
        )


class ArtTally:
    """The same through PopART."""

    Error, Fault = popart.popart_exception, popart.poplar_application_runtime_error

    def __init__(self, iterations, accumulation, replicas, width=2):
        model = onnx.parser.parse_model("""
            <ir_version: 7, opset_import: ["" : 11]>
            g (float[1] x, int32[1] index) => (float[1] noise, float loss) {
                kept = Dropout(x)
                noise = Gather(kept, index)
                product = Mul(x, w)
                loss = ReduceSum <keepdims = 0> (product)
            }""")
        self.state = {"w": np.zeros(width, np.float32), "Step___w": np.zeros((), np.float32)}
        model.graph.initializer.append(onnx.numpy_helper.from_array(self.state["w"], "w"))
        values = {"LearningRate": 1, "Beta1": 0, "Beta2": 0, "Eps": 1e-12}
        self.accumulation = accumulation
        self.session = popart.TrainingSession(
            model.SerializeToString(),
            popart.DataFlow(iterations, {"noise": popart.AnchorReturnType("Final")}),
            "loss",
            popart.Adam({f"default{name}": (value, False) for name, value in values.items()}),
            popart.DeviceManager().acquireAvailableDevice(replicas),
            userOptions=popart.SessionOptions(
                enableGradientAccumulation=True,
                accumulationFactor=accumulation,
                enableReplicatedGraphs=True,
                replicatedGraphCount=replicas,
            ),
        )
        self.session.prepareDevice()
        self.session.weightsFromHost()
        self.session.setRandomSeed(0)
        self.x = np.ones(iterations * accumulation * replicas, np.float32)
        self.index = np.zeros(len(self.x), np.int32)

    def run(self):
        inputs = {"x": self.x, "index": self.index}
        self.session.run(popart.PyStepIO(inputs, self.session.initAnchorArrays()))

    def fetch(self):
        self.session.weightsToHost()

    def fetched(self):
        """The updates that the host's copy has had."""
        self.session.readWeights(popart.PyWeightsIO(self.state))
        return agreed(*np.unique(-self.state["w"]).tolist(), self.state["Step___w"].item())

    def updates(self):
        self.fetch()
        return agreed(self.fetched(), (self.session.getRandomSeed() >> 32) / self.accumulation)
