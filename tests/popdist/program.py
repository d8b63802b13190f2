"""A job's program, for the tests: `program.py TASK FOLDER`, or `program.py --serve`."""

import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import popart
import popdist
import popdist.popart
import popdist.poptorch
import poptorch
from abele.functional import collectives

REPLICAS, ITERATIONS, ACCUMULATION = 4, 3, 2


class Net(nn.Module):
    def __init__(self, grouped):
        super().__init__()
        self.layer = nn.Linear(5, 5)
        self.gain = nn.Parameter(torch.randn(2, 5) if grouped else torch.randn(5))

    def forward(self, x):
        x = nn.functional.dropout(self.layer(x), 0.2) * self.gain
        x = collectives.all_gather(x, [[0, 2], [1, 3]]).prod(0) + collectives.all_reduce(x)
        return poptorch.identity_loss(x.tanh().square(), "mean")


def own_share(batch):
    first = popdist.getReplicaIndexOffset()
    return batch[:, first : first + popdist.getNumLocalReplicas()].flatten(0, 2)


def train_poptorch(grouped):
    options = popdist.poptorch.Options().deviceIterations(ITERATIONS).randomSeed(1)
    options.Training.gradientAccumulation(ACCUMULATION)
    model = Net(grouped)
    trainer = poptorch.trainingModel(
        model, options, poptorch.optim.SGD(model.parameters(), 0.3, 0.5)
    )
    if grouped:
        retrieval = poptorch.VariableRetrievalMode.OnePerGroup
        trainer.gain.replicaGrouping(poptorch.CommGroupType.Consecutive, 2, retrieval)
    for _ in range(2):
        trainer(own_share(torch.randn(ITERATIONS * ACCUMULATION, REPLICAS, 3, 5)))
    trainer.destroy()
    return model.state_dict()


def train_popart():
    builder, options = popart.Builder(), popart.SessionOptions()
    popdist.popart.configureSessionOptions(options)
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [3, 5]))
    array = np.full((5, 2), 1 + popdist.getInstanceIndex(), np.float32)
    weight = builder.addInitializedInputTensor(array)
    pairs = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Consecutive, 2))
    gain = builder.addInitializedInputTensor(np.float32([[1, 2], [3, 4]]), pairs)
    y = builder.aiOnnx.mul([builder.aiOnnx.matmul([x, weight]), gain])
    loss = builder.aiGraphcore.l1loss([y], 1.0)
    flow, device = popart.DataFlow(ITERATIONS, [loss]), popdist.popart.getDevice()
    session = popart.TrainingSession(
        builder.getModelProto(), flow, loss, popart.ConstSGD(0.1), device, userOptions=options
    )
    session.prepareDevice()
    session.broadcastWeights()
    session.weightsFromHost()
    batch = own_share(torch.randn(ITERATIONS, REPLICAS, 3, 5)).contiguous().numpy()
    session.run(popart.PyStepIO({x: batch}, session.initAnchorArrays()))
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({weight: array}))
    return torch.from_numpy(array)


class Wide(nn.Sequential):
    """It has no collective, so native code makes the sums. Its sizes are odd."""

    def __init__(self):
        super().__init__(nn.Linear(5, 301), nn.Tanh(), nn.Linear(301, 203))

    def forward(self, x):
        return poptorch.identity_loss(super().forward(x).square(), "mean")


def train_unevenly(folder):
    """Instance 0 has two threads, 1 is sometimes late, and the others are on replay."""
    rank = popdist.getInstanceIndex()
    torch.set_num_threads(1 if rank else 2)
    os.environ["ABELE_BACKEND"] = "native" if rank < 2 else "replay"
    options = popdist.poptorch.Options().deviceIterations(ITERATIONS).randomSeed(1)
    model = Wide()
    trainer = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 0.5))
    for call in range(4):
        time.sleep(0.1 * (rank == 1 and call == 2))
        trainer(own_share(torch.randn(ITERATIONS, REPLICAS, 3, 5)))
    torch.save(model.state_dict(), folder / f"weights{rank}.pt")


def train(folder):
    weights = [train_poptorch(False), train_poptorch(True), train_popart()]
    last = popdist.getNumInstances() - 1
    popdist.execute_on_instances({last}, torch.save, weights, folder / "weights.pt")
    assert (folder / "weights.pt").exists()


class Small(nn.Linear):
    def forward(self, x):
        return poptorch.identity_loss(super().forward(x), "mean")


def misbehave(task):
    torch.manual_seed(rank := popdist.getInstanceIndex())
    trainer = poptorch.trainingModel(Small(2, 2), popdist.poptorch.Options())
    for step in range(4):
        if rank == 1 and step == 2:
            if task == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            return
        trainer(torch.ones(2))


def close_group(folder):
    popdist.synchronize()
    torch.distributed.destroy_process_group()


def fork_jobs():
    """Run each job that stdin describes, and print its instances' statuses.

    Returns in each instance. They share this process's imports, which are most of the work.
    """
    torch.optim.SGD([torch.zeros(1)])
    gc.freeze()
    for line in sys.stdin:
        arguments, variables, errors = json.loads(line)
        children = []
        for rank in range(int(variables["WORLD_SIZE"])):
            if not (child := os.fork()):
                os.environ.update(variables, RANK=str(rank))
                file = os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                os.dup2(file, 1), os.dup2(file, 2)
                return arguments
            children.append(child)
        print(*(os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in children), flush=True)
    sys.exit()


if __name__ == "__main__":
    name, *rest = fork_jobs() if sys.argv[1] == "--serve" else sys.argv[1:]
    task = {"train": train, "uneven": train_unevenly, "close": close_group}.get(name)
    task(Path(rest[0])) if task else misbehave(name)
