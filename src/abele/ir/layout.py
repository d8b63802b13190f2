"""How a call's work is arranged."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """One call is `iterations` updates, each of `accumulation` micro-batches on every replica."""

    iterations: int = 1
    accumulation: int = 1
    replicas: int = 1
    mean: bool = True
    """Whether an update's gradient is the mean over its micro-batches, rather than the sum."""
    running_mean: bool = False
    """Whether that mean is kept as it goes, which suits a half-precision accumulator."""
    process: int = 0
    processes: int = 1
    """This process's rank, and how many run the step together with `replicas` each."""

    @property
    def all_replicas(self) -> int:
        return self.replicas * self.processes

    @property
    def summands(self) -> int:
        """How many gradients are summed before a mean is taken, or 1 if no such mean is."""
        return self.accumulation * self.all_replicas if self.mean and not self.running_mean else 1

    @property
    def first_replica(self) -> int:
        """The number, in the whole job, of this process's first replica."""
        return self.replicas * self.process
