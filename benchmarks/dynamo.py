"""`torch.compile(model, backend="abele")` beside eager and Inductor: forward and backward."""

import argparse
import os
import sys
from functools import partial

import numpy as np
import torch
from arena import Call, compete, describe_machine, print_table
from workloads import MAIN, WORKLOADS

BACKENDS = ("eager", "inductor", "abele")


def passes(name: str, backend: str) -> Call:
    """A forward and a backward pass, which give the gradients. No optimizer is timed."""
    os.environ.pop("ABELE_BACKEND", None)
    workload = WORKLOADS[name]
    model = workload.model()
    batch = [x[: workload.micro_batch] for x in workload.batch()]
    parameters = list(model.parameters())
    torch.compile(lambda x: x + 1, backend="eager")(batch[0])  # Loads Dynamo, which both need.
    forward = model if backend == "eager" else torch.compile(model, backend=backend)

    def call() -> torch.Tensor:
        for parameter in parameters:
            parameter.grad = None
        forward(*batch).backward()
        return parameters[0].grad

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(WORKLOADS)} (default: first five)")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    print(describe_machine())
    rows = [["Model", "Eager", "Inductor", "Abele", "Over Inductor", "First: Inductor", "Abele"]]
    for name in options.names or MAIN:
        entries = {backend: partial(passes, name, backend) for backend in BACKENDS}
        eager, theirs, ours = results = compete(entries, options.rounds, 0.2).values()
        gap = np.linalg.norm(ours.first_value - eager.first_value)
        if not gap <= 1e-2 * np.linalg.norm(eager.first_value):
            sys.exit(f"{name}: Abele's gradients are not eager's")
        rows.append([name, *(f"{result.seconds * 1e6:,.0f}" for result in results)])
        rows[-1].append(f"{theirs.seconds / ours.seconds:.2f}x")
        rows[-1] += [f"{result.first_seconds:.1f}" for result in (theirs, ours)]
        print(*rows[-1], flush=True)
    print_table("Microseconds for both passes, and seconds for the first with empty caches", rows)


if __name__ == "__main__":
    main()
