import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import types

import pytest
import torch
from sample_datasets import Numbers, Reused, Stream
from waiting import eventually, is_running

import poptorch
from poptorch import SharingStrategy


def accessor(dataset, **kwargs):
    kwargs.setdefault("sharing_strategy", SharingStrategy.Fork)
    return poptorch.AsynchronousDataAccessor(dataset, **kwargs)


def values(items):
    return [item.tolist() for item in items]


def test_a_strategy_can_be_named():
    rows = (torch.arange(2) for _ in range(1))  # It cannot be pickled, so only a fork has it.
    assert values(accessor(rows, sharing_strategy="Fork", load_indefinitely=False)) == [[0, 1]]
    with pytest.raises(AssertionError, match="SharingStrategy"):
        accessor([], sharing_strategy="Spoon")


@pytest.mark.parametrize("strategy", [SharingStrategy.ForkServer, SharingStrategy.FileSystem])
def test_a_fresh_interpreter_can_do_the_loading(strategy):
    data = torch.utils.data.DataLoader(torch.arange(6), batch_size=2, num_workers=1)
    assert values(accessor(data, sharing_strategy=strategy)) == [[0, 1], [2, 3], [4, 5]]


def test_a_dataset_that_cannot_be_pickled_names_the_cure():
    with pytest.raises(poptorch.Error, match=r"SharingStrategy\.Fork"):
        accessor([lambda: 0], sharing_strategy=SharingStrategy.ForkServer)


def test_a_dataset_that_the_new_process_cannot_import_names_the_cure(monkeypatch):
    notebook = types.ModuleType("notebook")
    notebook.Rows = type("Rows", (list,), {"__module__": "notebook"})
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    with pytest.raises(poptorch.Error, match=r"exit code 1.*SharingStrategy\.Fork"):
        accessor(notebook.Rows([0]), sharing_strategy=SharingStrategy.ForkServer)


@pytest.mark.parametrize("load_indefinitely", [True, False])
@pytest.mark.parametrize("buffer_size", [1, 3, 20])
def test_each_pass_starts_from_the_beginning(load_indefinitely, buffer_size):
    data = accessor(Stream(7), load_indefinitely=load_indefinitely, buffer_size=buffer_size)
    for wanted in [7, 0, 1, 6, 9, 9, 3, 7]:
        read = [item.item() for _, item in zip(range(wanted), data, strict=False)]
        assert read == list(range(min(wanted, 7)))
    assert len(data) == 7


def test_a_pass_can_be_continued_but_not_after_a_newer_one_began():
    data = accessor(Stream(4))
    first = iter(data)
    assert [next(first).item(), next(data).item(), *values(first)] == [0, 1, 2, 3]
    second = iter(data)
    next(second)
    assert values(data) == [0, 1, 2, 3]
    with pytest.raises(poptorch.Error, match="ended by a newer one"):
        next(second)


def test_items_stay_valid_when_the_dataset_reuses_its_memory():
    assert values(list(accessor(Reused()))) == [[n, n] for n in range(1, 7)]


def test_items_keep_their_dtypes_shapes_and_plain_values():
    dtypes = [torch.bool, torch.half, torch.int64, torch.bfloat16, torch.uint8, torch.float64]
    items = [
        {"a": (torch.rand(n * 50, 3) * 9).to(dtype).T, "b": [torch.tensor(n), None]}
        for n, dtype in enumerate(dtypes)
    ]
    torch.testing.assert_close(list(accessor(items)), items, rtol=0, atol=0)


def test_rebatched_size_regroups_rows():
    data = accessor(torch.utils.data.DataLoader(torch.arange(7), batch_size=2), rebatched_size=3)
    assert (len(data), values(data)) == (3, [[0, 1, 2], [3, 4, 5], [6]])


def test_early_preload_fills_the_buffer_before_the_first_pass():
    lazy, early = (accessor(Stream(9), buffer_size=4, early_preload=on) for on in (False, True))
    eventually(lambda: sum(early._worker._data_buffers.indices_mem) == 4)
    assert sum(lazy._worker._data_buffers.indices_mem) == 1


@pytest.mark.parametrize(("dataset", "cause"), [([], "empty"), (Numbers(3, bad=0), "no sample 0")])
def test_failing_to_fetch_the_first_item_fails_the_constructor(dataset, cause):
    with pytest.raises(poptorch.Error, match=f"(?s)worker thread failed to start.*{cause}"):
        accessor(dataset)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kill", [False, True])
def test_a_worker_that_raises_or_dies_is_an_error_and_never_a_short_epoch(workers, kill):
    data = accessor(torch.utils.data.DataLoader(Numbers(20, 15, kill), num_workers=workers))
    death = r"DataLoader worker.* (is killed|exited unexpectedly)" if workers else "code -9"
    for _ in range(2):
        with pytest.raises(poptorch.Error, match=death if kill else "sample 15"):
            list(data)


def sent_by_a_dead_worker():
    """Reads a batch as torch's loader does just before it learns that the sender has died."""
    yield 0
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.Process(target=lambda: theirs.send(torch.ones(1)) or theirs.recv())
    worker.start()
    ours.poll(None)
    worker.kill()
    worker.join()
    yield ours.recv()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shares tensors by descriptor.")
def test_a_workers_broken_connection_is_reported_as_its_death():
    with pytest.raises(poptorch.Error, match="DataLoader worker exited unexpectedly"):
        list(accessor(sent_by_a_dead_worker()))


def test_an_item_lost_to_a_signal_is_an_error_and_never_a_hang(monkeypatch):
    def interrupted(*_):
        raise TimeoutError

    items = iter(data := accessor(Stream(9)))
    next(items)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(data._worker, "unpack", interrupted)
        next(items)
    with pytest.raises(poptorch.Error, match="interrupted in the middle of an item"):
        list(data)


def test_an_asynchronous_loader_is_not_wrapped_again():
    loader = poptorch.DataLoader(
        poptorch.Options(),
        Stream(2),
        mode=poptorch.DataLoaderMode.Async,
        async_options={"sharing_strategy": SharingStrategy.Fork},
    )
    with pytest.raises(poptorch.Error, match="already asynchronous"):
        accessor(loader)
    loader.terminate()
    with pytest.raises(poptorch.Error, match=r"after terminate\(\)"):
        iter(loader)


def test_the_process_ends_with_its_accessor():
    data = accessor(Stream(9))
    pid = data._worker._process.pid
    del data
    gc.collect()
    assert not is_running(pid)


def test_sigint_ends_the_process_silently(capfd):
    data = accessor(torch.utils.data.DataLoader(Stream(50), num_workers=1))
    os.kill(data._worker._process.pid, signal.SIGINT)
    with pytest.raises(poptorch.Error, match="ended with exit code 0"):
        list(data)
    assert capfd.readouterr() == ("", "")


ORPHANS = """
import os, torch, poptorch
data = poptorch.DataLoader(
    poptorch.Options(), range(99), num_workers=1, mode=poptorch.DataLoaderMode.Async,
    collate_fn=lambda _: torch.tensor([os.getpid(), os.getppid()]),
    async_options={"sharing_strategy": poptorch.SharingStrategy.Fork},
)
print(*next(iter(data)).tolist(), flush=True)
input()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_nothing_outlives_the_program(killed):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", ORPHANS], **pipes) as program:
        pids = [int(pid) for pid in program.stdout.readline().split()]
        assert len(pids) == 2 and all(map(is_running, pids))
        if killed:
            program.kill()
        assert program.communicate(b"\n") == (b"", b"")
    eventually(lambda: not any(map(is_running, pids)))
