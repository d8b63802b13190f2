"""Datasets for the loader tests, in a module that a loading process can import."""

import os
import signal

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


class Numbers(Dataset):
    """Item i is the number i, its square and its name. Item `bad` raises, or kills its process."""

    def __init__(self, length, bad=None, kill=False):
        self.length, self.bad, self.kill = length, bad, kill

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.bad:
            if self.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError(f"no sample {index}")
        return {"x": torch.tensor(index), "more": (torch.tensor([index**2.0]), f"n{index}")}


class Stream(IterableDataset):
    """The numbers below `length`, dealt out to the workers."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        info = get_worker_info()
        start, step = (info.id, info.num_workers) if info else (0, 1)
        return map(torch.tensor, range(start, self.length, step))


class Reused:
    """Yields one tensor again and again, changed in place."""

    def __iter__(self):
        buffer = torch.zeros(2)
        for _ in range(6):
            yield buffer.add_(1)
