"""Runs a function as a step of the engine, and compares it with eager PyTorch."""

import torch

from abele.ir.graph import calls, tensors_of
from abele.runtime import training
from abele.runtime.session import Session
from abele.step import Forward, Gradient, Input, Layout, Model, Output, capture_step, optim


def loss_of(results):
    """A sum in which every element has a weight of its own."""
    floats = [x.float().flatten() for x in results if x.is_floating_point()]
    return sum((x * torch.arange(1.0, len(x) + 1).sin()).sum() for x in floats)


def session_for(function, *examples, gradients=False, replicas=1):
    """A session that outputs the results, then the gradient of each floating-point argument."""

    def forward(_, arguments):
        results = list(tensors_of(function(*[x.clone() for x in arguments])))
        watched = [Gradient(x) for x in arguments if x.requires_grad]
        return Forward(
            list(map(Output, results + watched)), loss_of(results) if gradients else None
        )

    inputs = [
        Input(tuple(x.shape), x.dtype, requires_grad=gradients and x.is_floating_point())
        for x in examples
    ]
    optimizer = optim.Optimizer({}) if gradients else None
    step = capture_step(Model(forward, {}, inputs), Layout(replicas=replicas), optimizer)
    session = Session(step, progress=False)
    training.set_hypers(session, [])
    session.random_state = [0]
    return session


def run(session, *arguments):
    return [stack[0].squeeze(0) for stack in session.run([x.contiguous() for x in arguments])]


def compiled(function, *arguments, gradients=False):
    return run(session_for(function, *arguments, gradients=gradients), *arguments)


def eager(function, *arguments, gradients=False):
    leaves = [x.clone().requires_grad_(gradients and x.is_floating_point()) for x in arguments]
    results = list(tensors_of(function(*[x.clone() for x in leaves])))
    wanted = [x for x in leaves if x.requires_grad]
    grads = torch.autograd.grad(loss_of(results), wanted, materialize_grads=True) if wanted else ()
    return [x.detach() for x in (*results, *grads)]


def assert_like_eager(function, *arguments, gradients=True, **tolerances):
    torch.testing.assert_close(
        compiled(function, *arguments, gradients=gradients),
        eager(function, *arguments, gradients=gradients),
        **(tolerances or {"rtol": 1e-4, "atol": 1e-5}),
    )


def nodes_of(session):
    return [node for segment in session.step.program.segments for node in calls(segment.graph)]
