import random

import pytest
import torch
from sample_datasets import Numbers, Stream
from torch.utils.data import BatchSampler, SequentialSampler

import poptorch
from poptorch import DataLoaderMode as Mode

FORK = {"sharing_strategy": poptorch.SharingStrategy.Fork}


def loader(dataset, options=None, **kwargs):
    return poptorch.DataLoader(options or poptorch.Options(), dataset, async_options=FORK, **kwargs)


def numbers(batches):
    return [batch["x"].tolist() for batch in batches]


def chunks(items, size, drop_last):
    parts = [items[start : start + size] for start in range(0, len(items), size)]
    return [part for part in parts if len(part) == size or not drop_last]


@pytest.mark.parametrize("seed", range(18))
def test_every_mode_and_layout_gives_the_same_batches(seed):
    pick = random.Random(seed)
    rows, iterations, accumulation, replicas = (pick.randint(1, 2) for _ in range(4))
    options = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    options.Training.gradientAccumulation(accumulation)
    length, drop_last = pick.randint(16, 40), pick.random() < 0.5
    data = loader(
        Numbers(length),
        options,
        batch_size=rows,
        drop_last=drop_last,
        num_workers=pick.choice([0, 0, 1]),
        mode=Mode(seed % 3),
        rebatched_worker_size=pick.choice([None, 1, 3]),
    )
    assert data.combinedBatchSize == rows * iterations * accumulation * replicas
    expected = chunks(list(range(length)), data.combinedBatchSize, drop_last)
    assert len(data) == len(expected)
    for _ in range(2):
        batches = list(data)
        assert numbers(batches) == expected
        for batch, indices in zip(batches, expected, strict=True):
            squares, names = batch["more"]
            assert squares.tolist() == [[index**2] for index in indices]
            assert list(names) == [f"n{index}" for index in indices]


def test_replicas_that_share_an_input_count_once():
    options = poptorch.Options().replicationFactor(4)
    options.inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive)
    assert loader(Numbers(20), options, batch_size=3).combinedBatchSize == 6


def test_no_batch_size_means_no_batching():
    data = loader(Numbers(3), poptorch.Options().deviceIterations(2), batch_size=None)
    assert data.combinedBatchSize is None
    assert numbers(data) == [0, 1, 2]


def test_a_short_last_batch_is_announced(caplog):
    loader(Numbers(8), batch_size=4, drop_last=False)
    assert not caplog.text
    loader(Numbers(9), batch_size=4, drop_last=False)
    assert "1 rows instead of 4" in caplog.text


@pytest.mark.parametrize(
    ("mode", "drop_last", "sizes"),
    [
        (Mode.Sync, True, [4, 4]),
        (Mode.AsyncRebatched, True, [4, 4, 4]),
        (Mode.Async, False, [4, 4, 4, 2]),
    ],
)
def test_rebatching_leaves_one_remainder_instead_of_one_per_worker(mode, drop_last, sizes):
    batches = list(loader(Stream(14), batch_size=4, num_workers=2, mode=mode, drop_last=drop_last))
    assert [len(batch) for batch in batches] == sizes
    assert len(set(torch.cat(batches).tolist())) == sum(sizes)


@pytest.mark.parametrize("mode", [Mode.Sync, Mode.AsyncRebatched])
@pytest.mark.parametrize("drop_last", [True, False])
def test_each_batch_of_a_sampler_is_collated_alone(mode, drop_last):
    data = loader(
        range(10),
        poptorch.Options().deviceIterations(2),
        batch_sampler=BatchSampler(SequentialSampler(range(10)), 2, drop_last=False),
        collate_fn=lambda items: torch.tensor([*items, -1]),
        num_workers=1,
        multiprocessing_context="fork",
        mode=mode,
        drop_last=drop_last,
    )
    expected = [[0, 1, -1, 2, 3, -1], [4, 5, -1, 6, 7, -1]] + [[8, 9, -1]] * (not drop_last)
    assert [batch.tolist() for batch in data] == expected
    assert (len(data), data.combinedBatchSize) == (len(expected), 4)


@pytest.mark.parametrize("clash", [{"batch_size": 2}, {"shuffle": True}])
def test_a_batch_sampler_excludes_other_ways_of_batching(clash):
    with pytest.raises(poptorch.Error, match=f"mutually exclusive with {next(iter(clash))}"):
        loader(Numbers(4), batch_sampler=[[0, 1]], **clash)


def test_values_that_cannot_be_joined_are_refused():
    data = loader(
        range(4),
        poptorch.Options().deviceIterations(2),
        batch_sampler=[[0, 1], [2, 3]],
        collate_fn=lambda items: (torch.tensor(items), items[0]),
    )
    with pytest.raises(poptorch.Error, match="cannot be regrouped"):
        list(data)


def test_async_shuffles_as_sync_does_and_a_second_loader_differs():
    def epoch(mode):
        return numbers(loader(Numbers(20), batch_size=5, shuffle=True, mode=mode))

    expected = epoch(Mode.Sync)
    torch.manual_seed(0)
    assert epoch(Mode.Async) == expected
    assert epoch(Mode.Async) != expected


def in_job(index, count, seed=7):
    options = poptorch.Options() if seed is None else poptorch.Options().randomSeed(seed)
    options.Distributed.configureProcessId(index, count)
    return options


@pytest.mark.parametrize(
    ("drop_last", "bounds"),
    [(True, [(0, 6), (6, 12), (12, 18)]), (False, [(0, 8), (8, 16), (16, 23)])],
)
def test_processes_get_contiguous_shares(drop_last, bounds):
    for index, (start, stop) in enumerate(bounds):
        data = loader(Numbers(23), in_job(index, 3), batch_size=2, drop_last=drop_last)
        assert numbers(data) == chunks(list(range(start, stop)), 2, drop_last)


def test_shuffled_shares_stay_disjoint_however_far_each_process_reads():
    loaders = [
        loader(Numbers(21), in_job(index, 3), batch_size=2, shuffle=True, **kwargs)
        for index, kwargs in enumerate([{}, {"mode": Mode.Async}, {"num_workers": 1}])
    ]
    epochs = []
    for _ in range(3):
        for data, read in zip(loaders, [1, 2, 3], strict=True):
            list(zip(range(read), data, strict=False))
        seen = [x for data in loaders for batch in numbers(data) for x in batch]
        assert len(set(seen)) == len(seen) == 18
        assert seen not in epochs
        epochs.append(seen)


def test_what_cannot_be_shared_between_processes_is_refused():
    with pytest.raises(AssertionError, match="randomSeed"):
        loader(Numbers(8), in_job(0, 2, seed=None), shuffle=True)
    with pytest.raises(AssertionError, match="auto_distributed_partitioning=False"):
        loader(Stream(8), in_job(0, 2))
    assert len(loader(Stream(8), in_job(0, 2), auto_distributed_partitioning=False)) == 8


@pytest.mark.parametrize("shuffle", [False, True])
def test_tensors_are_batched_as_torch_batches_them(shuffle):
    dataset = torch.utils.data.TensorDataset(
        torch.randn(3, 2, 23).permute(2, 1, 0), torch.arange(23)
    )
    ours = poptorch.DataLoader(poptorch.Options().deviceIterations(2), dataset, 3, shuffle)
    theirs = torch.utils.data.DataLoader(dataset, 6, shuffle, drop_last=True)
    epochs = []
    for loader in (ours, theirs):
        torch.manual_seed(1)
        epochs.append([list(loader), list(loader), torch.rand(1)])
    torch.testing.assert_close(*epochs, rtol=0, atol=0, check_stride=True)
