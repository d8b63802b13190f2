"""Any number of threads gives the same bits, whichever way PyTorch starts them."""

import ctypes
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from native_models import trained
from native_support import load, plan

from abele.backends.native import executable, fusion, loading, source
from abele.base import system
from abele.ir import interface
from abele.ir.slots import Place

Piece = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3, Piece, ctypes.c_void_p)
QUOTA = system.cpu_quota
WAYS = ["usual", "under a quota", "taking turns"]


@pytest.fixture(autouse=True)
def keen(monkeypatch):
    """Share even small work among all the threads."""
    monkeypatch.setenv("ABELE_BACKEND", "native")
    monkeypatch.setattr(fusion, "_SHARED_LOOP", 200)
    monkeypatch.setattr(fusion, "_SHARED_CALL", 200)
    monkeypatch.setattr(system, "cpu_quota", lambda: None)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def use(way, monkeypatch):
    """Start threads in one of the WAYS, and return the functions that do so."""
    if way == "under a quota" and sys.platform != "linux":
        pytest.skip("Only Linux has quotas.")
    monkeypatch.setattr(system, "cpu_quota", lambda: 99 if way == "under a quota" else None)
    monkeypatch.setattr(loading, "_has_openmp", lambda: way != "taking turns")
    fields = loading.torch_threads.__wrapped__()
    assert ("parallel" in fields) == (way == "under a quota")
    monkeypatch.setattr(executable, "torch_threads", lambda: fields)
    return fields


class Product:
    """A program in which each thread copies an operand, and so leaves a mark in its scratch."""

    def __init__(self):
        rows = torch.randint(9, (1100, 200), generator=torch.Generator().manual_seed(0)).float()
        a, b = rows.split([70, 1030])  # With so few rows, threads have no columns in common.
        self.expected = (a @ b.t()).sum(0)
        self.native, self.frame, _ = load(*plan([(lambda a, b: (a @ b.t()).sum(0), [a, b])]))

    def run(self):
        """Check the result, and return how many threads worked on it."""
        self.frame.stacks[-1].zero_()
        self.native._scratch.zero_()
        self.native.run_segment(0, Place(0, 0, 0))
        assert torch.equal(self.frame.stacks[-1], self.expected)
        marks = self.native._scratch.view(torch.float32).view(-1, interface.THREAD_SCRATCH)
        return int(marks.any(1).sum())


@pytest.mark.parametrize(
    "name",
    [
        "cnn",
        pytest.param("transformer", marks=pytest.mark.long),
        pytest.param("lstm", marks=pytest.mark.long),
    ],
)
def test_training_gives_the_same_bits_on_1_3_and_16_threads(name, monkeypatch):
    def on(threads):
        torch.set_num_threads(threads)
        return trained(name)

    use("usual", monkeypatch)
    alone, *others = on(1), on(3), on(16)
    use("under a quota" if sys.platform == "linux" else "taking turns", monkeypatch)
    torch.testing.assert_close([*others, on(3), on(16)], [alone] * 4, rtol=0, atol=0)


def test_kernels_with_many_sizes_of_share_give_the_same_bits(monkeypatch):
    seen, share_of = set(), source.share_of
    monkeypatch.setattr(fusion, "_SHARED_LOOP", 5000)
    monkeypatch.setattr(fusion, "_SHARED_CALL", 20_000)
    monkeypatch.setattr(source, "share_of", lambda k: seen.add(share_of(k)) or share_of(k))
    use("usual", monkeypatch)
    results = [torch.set_num_threads(threads) or trained("cnn") for threads in (1, 3, 16)]
    assert seen >= {1, 2, 4, 8, 16}
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(("size", "share"), [(32, 1), (60, 2), (70, 4), (96, 8), (124, 16)])
def test_a_kernel_takes_the_threads_that_its_work_repays(size, share, monkeypatch):
    monkeypatch.undo()
    use("usual", monkeypatch)
    torch.set_num_threads(16)
    small, large = torch.ones(size, size), torch.ones(1, 1 << 21)
    native, *_ = load(*plan([(lambda x, y: (x @ x.t(), y + 1), [small, large])]))
    native.run_segment(0, Place(0, 0, 0))
    marks = native._scratch.view(torch.float32).view(16, interface.THREAD_SCRATCH)
    assert marks.any(1).tolist() == [rank < share for rank in range(16)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_weight_that_is_packed_together_gives_the_same_bits(dtype, monkeypatch):
    use("usual", monkeypatch)
    x, weight = torch.randn(500, 700), torch.randn(150, 700).to(dtype)
    native, frame, _ = load(*plan([(lambda x, weight: x @ weight.t().float(), [x, weight])]))
    results = []
    for threads in (1, 3, 16):
        torch.set_num_threads(threads)
        native.run_segment(0, Place(0, 0, 0))
        results.append(frame.stacks[-1].clone())
        assert bool(native._pool.any()) == (threads == 16)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    torch.testing.assert_close(results[0], x @ weight.t().float(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("way", WAYS)
def test_the_team_is_as_large_as_torch_and_the_quota_allow(way, monkeypatch):
    use(way, monkeypatch)
    product = Product()
    for threads in (1, 3, 16, 2):
        torch.set_num_threads(threads)
        assert product.run() == threads
    torch.set_num_threads(16)
    monkeypatch.setattr(system, "cpu_quota", lambda: 5)
    assert product.run() == 5


@pytest.mark.parametrize("way", WAYS)
def test_callers_on_several_threads_each_get_a_team(way, monkeypatch):
    use(way, monkeypatch)
    torch.set_num_threads(3)
    with ThreadPoolExecutor(3) as pool:
        products = [Product() for _ in range(3)]
        assert list(pool.map(lambda p: {p.run() for _ in range(3)}, products)) == [{3}] * 3


def test_a_team_may_get_fewer_threads_than_it_asks_for(monkeypatch):
    use("usual", monkeypatch)
    product = Product()
    monkeypatch.setattr(executable, "most_threads", lambda: 7)
    for given in (1, 3, 5, 6):
        torch.set_num_threads(given)
        assert product.run() == given


def test_a_call_from_one_of_torchs_threads_runs_on_that_one(monkeypatch):
    parallel_for = ParallelFor(use("usual", monkeypatch)["parallel_for"])
    torch.set_num_threads(2)
    products, teams = [Product(), Product()], {}
    piece = Piece(lambda begin, *_: teams.update({threading.get_ident(): products[begin].run()}))
    assert parallel_for(0, 2, 1, piece, None) == 0
    assert list(teams.values()) == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="It lists threads in /proc.")
def test_a_small_team_does_not_end_torchs_other_threads(monkeypatch):
    use("usual", monkeypatch)
    product, x = Product(), torch.zeros(1 << 17)
    monkeypatch.setattr(executable, "most_threads", lambda: 2)
    torch.set_num_threads(6)
    x.add_(1)
    before = set(os.listdir("/proc/self/task"))
    assert product.run() == 2
    x.add_(1)
    assert set(os.listdir("/proc/self/task")) <= before


V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.skipif(sys.platform == "win32", reason="Control groups are Linux's.")
@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/a/b", {"a/cpu.max": "280000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 3),
        ("0::/a", {"b/cpu.max": "200000 100000\n"}, None),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1", V1 | {"cpu/cpu.cfs_quota_us": "200000\n"}, 2),
        ("1:cpu:/\n0::/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, None),
    ],
)
def test_the_quota_is_the_least_of_the_groups_above(tmp_path, groups, files, cores):
    assert QUOTA.__wrapped__(tmp_path) is None
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert QUOTA(tmp_path) == cores
