"""One process's share of a dataset, in a job of several processes."""

from collections.abc import Iterator

import torch

from poptorch.options import Options


class ShareSampler(torch.utils.data.Sampler[int]):
    """This process's indices. In each epoch, no other process of the job has any of them."""

    def __init__(self, length: int, options: Options, batch: int, drop_last: bool, shuffle: bool):
        index, processes = options.Distributed.processId, options.Distributed.numProcesses
        if drop_last:
            share, extra = length // (batch * processes) * batch, 0
        else:
            share, extra = divmod(length, processes)
        self._length = length
        self._start = index * share + min(index, extra)
        self._count = share + (index < extra)
        self._shift = length % share if drop_last and share else 0
        self._epochs = 0
        self._random_state: bytes | None = None
        if shuffle:
            if not options.exists("random_seed"):
                raise AssertionError(
                    "Processes that shuffle one dataset must agree on its order: call "
                    "Options.randomSeed() with the same seed in each."
                )
            self._keep(torch.Generator().manual_seed(options.random_seed))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        if self._random_state is None:
            yield from range(self._start, self._start + self._count)
            return
        generator = torch.Generator()
        generator.set_state(torch.frombuffer(bytearray(self._random_state), dtype=torch.uint8))
        order = torch.randperm(self._length, generator=generator)
        self._keep(generator)
        self._epochs += 1
        start = self._start + self._shift * (self._epochs % 2)
        yield from order[start : start + self._count].tolist()

    def _keep(self, generator: torch.Generator) -> None:
        # As bytes, because a generator does not survive being sent to a loading process.
        self._random_state = generator.get_state().numpy().tobytes()
