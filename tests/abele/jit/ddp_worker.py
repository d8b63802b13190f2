"""One of two processes for `test_distributed.py`. It prints how each case differed from eager."""

import contextlib
import json
import os
import sys
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import abele

CALLS = 12


def training(*layers, **options):
    net = nn.Sequential(nn.Linear(4, 6), *layers, nn.Tanh(), nn.Linear(6, 3))
    model = DistributedDataParallel(net, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def update(loss):
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return model, update


def buffers(wrap):
    model, update = training(nn.BatchNorm1d(6), nn.Dropout(0.2))
    step = wrap(lambda x: update(model(x).square().mean()))
    return model, step, lambda n: step(torch.randn(8, 4))


def large(wrap):
    """Its gradients take two buckets of shared memory, and it has no buffers to broadcast."""
    model, update = training(nn.Linear(6, 90_000), nn.Linear(90_000, 6))
    step = wrap(lambda x: update(model(x).square().mean()))
    return model, step, lambda n: step(torch.randn(2, 4))


def accumulation(wrap):
    model, update = training(nn.BatchNorm1d(6))

    @wrap
    def step(x, last):
        with contextlib.nullcontext() if last else model.no_sync():
            loss = model(x).square().mean()
            return update(loss) if last else loss.backward()

    return model, step, lambda n: step(torch.randn(8, 4), n % 2 == 1)


def uneven(wrap):
    """The ranks meet new shapes, other branches and a refusal, each at calls of their own."""
    (model, update), rank = training(), dist.get_rank()

    @wrap
    def step(x, before, after, refused):
        loss = model(x * 2 if before else x).square().mean()
        loss = update(loss)
        if refused:
            os.getppid()
        dist.all_reduce(loss)
        return -loss if after else loss

    def call(n):
        before, after = torch.tensor(n == 3 + rank), torch.tensor(n in (5 + rank, 7))
        return step(torch.randn(5 if (rank, n) == (1, 8) else 8, 4), before, after, n == 9 + rank)

    return model, step, call


def by_hand(wrap):
    net = nn.Linear(4, 3)

    @wrap
    def step(x):
        net.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        for parameter in net.parameters():
            dist.all_reduce(parameter.grad)
            parameter.data -= 0.1 * parameter.grad / dist.get_world_size()
        dist.all_reduce(loss, op=dist.ReduceOp.MAX)
        count = torch.ones((), dtype=torch.int64)
        dist.all_reduce(count)
        dist.all_reduce(x)
        return loss.item() + dist.get_rank() + count.item() + x.sum().item()

    return net, step, lambda n: step(torch.randn(8, 4))


def bad_label(wrap):
    """Eager raises before the collective, so neither a capture nor a program may make it."""

    @wrap
    def step(x, labels):
        loss, total = F.cross_entropy(x, labels), x.sum()
        dist.all_reduce(total)
        return loss + total

    def call(n):
        if n in (1, 6) and dist.get_rank():
            with contextlib.suppress(IndexError):
                step(torch.ones(2, 4), torch.tensor([0, 9]))
        return step(torch.randn(2, 4), torch.tensor([0, 1]))

    return nn.Identity(), step, call


def mixed(wrap):
    """Torch's own reducer runs between compiled calls, which use a method that was bound early."""
    model, update = training(nn.BatchNorm1d(6), gradient_as_bucket_view=True)
    forward = model.forward

    def plain(x):
        return update(forward(x).square().mean())

    step = wrap(plain)
    return model, step, lambda n: (plain if n in (0, 5, 6) else step)(torch.randn(8, 4))


def nested(wrap):
    """The outer function always runs eagerly, after a capture that has made collectives."""
    model, update = training(nn.BatchNorm1d(6))
    step = wrap(lambda x: update(model(x).square().mean()))

    @wrap
    def outer(x):
        try:
            loss = step(x)
            os.getppid()
            loss = loss + step(x + 1)
        finally:
            dist.all_reduce(loss)
        return loss

    return model, step, lambda n: outer(torch.randn(8, 4))


def backward_outside(wrap):
    model, update = training(nn.BatchNorm1d(6))
    step = wrap(model)
    return model, step, lambda n: update(step(torch.randn(8, 4)).square().mean())


def unused(wrap):
    model, update = training(find_unused_parameters=True)
    step = wrap(lambda x: update(model(x).square().mean()))
    return model, step, lambda n: step(torch.randn(8, 4))


def unfrozen(wrap):
    model, update = training(nn.Linear(6, 6).requires_grad_(False))
    model.requires_grad_()
    step = wrap(lambda x: update(model(x).square().mean()))
    return model, step, lambda n: step(torch.randn(8, 4))


def run(case, wrap):
    torch.manual_seed(dist.get_rank())
    model, step, call = case(wrap)
    results = [torch.as_tensor(x) for x in map(call, range(CALLS)) if x is not None]
    return step, torch.cat([x.double().flatten() for x in (*results, *model.state_dict().values())])


def compare(case):
    _, expected = run(case, lambda step: step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step, found = run(case, abele.compile)
    said = [str(x.message) for x in caught if x.category is abele.EagerWarning]
    gap = float((found - expected).abs().max())
    return {"gap": gap, "compiled": abele.explain(step).compiled_calls, "said": said}


def dead_peer(case, calls):
    _, step, call = case(abele.compile)
    for n in range(calls):
        call(n)
    if dist.get_rank():
        os._exit(0)
    try:
        call(calls)
    except RuntimeError:
        return {"error": traceback.format_exc(), "compiled": abele.explain(step).compiled_calls}
    return {}


def silent_peer():
    """The peer lives on, but makes no more calls."""
    group = dist.new_group(timeout=timedelta(seconds=60))
    group.set_timeout(timedelta(seconds=5))
    model, update = training(process_group=group)
    step, errors = abele.compile(lambda x: update(model(x).sum())), []
    dist.barrier()
    for _ in range(1 if dist.get_rank() else 3):
        try:
            step(torch.ones(2, 4))
        except RuntimeError as error:
            errors.append(str(error))
    dist.barrier()
    return {"errors": errors}


def outcome_of(name):
    if name == "silent_peer":
        return silent_peer()
    if name.endswith("_then_death"):
        case, calls, *_ = name.rsplit("_", 3)
        return dead_peer(globals()[case], int(calls))
    return compare(globals()[name])


if __name__ == "__main__":
    store, *names = sys.argv[1:]
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", store, timedelta(seconds=60), 2, rank)
    for name in names:
        if name == "one_decorated":
            run(buffers, abele.compile if rank else lambda step: step)
        else:
            os.write(1, f"{json.dumps(outcome_of(name) | {'rank': rank})}\n".encode())
    os._exit(0)
