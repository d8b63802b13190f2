"""`abele.compile` on a `DistributedDataParallel` step, in two Gloo processes of one thread each."""

import os
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import torch
import torch.distributed as dist
from arena import describe_machine, print_table
from step_workloads import plain_step
from torch.nn.parallel import DistributedDataParallel
from workloads import WORKLOADS

import abele

PROCESSES, ROUNDS, CALLS, FIRST_CALLS = 2, 7, 50, 10
LARGEST_DEVIATION = 0.05


def race(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=PROCESSES, rank=rank)
    workload = WORKLOADS["mlp"]
    batch = [column.split(workload.micro_batch)[rank] for column in workload.batch()]
    steps, moves = {}, []
    for name in "Eager", "Abele":
        model = DistributedDataParallel(workload.model())
        step = plain_step(model, workload.make_optimizer(model))
        steps[name] = abele.compile(step, strict=True) if name == "Abele" else step
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        for _ in range(FIRST_CALLS):
            steps[name](*batch)
        moves.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before)
    deviation = float((moves[1] - moves[0]).norm() / moves[0].norm())
    if not deviation <= LARGEST_DEVIATION:
        sys.exit(f"Abele's weights deviate by {deviation:.2g}")
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            dist.barrier()
            start = perf_counter()
            for _ in range(CALLS):
                step(*batch)
            times[name].append((perf_counter() - start) / CALLS * 1e6)
    if rank == 0:
        eager, ours = map(statistics.median, times.values())
        row = ["mlp", f"{eager:.0f}", f"{ours:.0f}", f"{eager / ours:.2f}x", f"{deviation:.1g}"]
        title = f"Microseconds a step, in {PROCESSES} processes ({describe_machine()})"
        print_table(title, [["Step", *steps, "Speed-up", "Deviation"], row])
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(race, (Path(folder, "store").as_uri(),), PROCESSES)
