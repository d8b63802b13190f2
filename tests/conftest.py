import gc
import os
import signal

import pytest
import torch


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        # The workers inherit this. An idle thread of one must not spin on the core of another.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hide the modules and the collected tests from the garbage collector, which makes it quick."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keep the tests away from the user's cache and device pool. Workers share only the cache."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ABELE_CACHE_DIR", str(shared / "kernel-cache"))
        patch.setenv("ABELE_POOL_DIR", str(tmp_path_factory.mktemp("pool")))
        patch.setenv("ABELE_BACKEND", "replay")
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A job in the background of a shell starts with Ctrl-C ignored, as do its children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def validated():
    """Any use of `torch.compile` turns the validation of distributions off for good."""
    torch.distributions.Distribution.set_default_validate_args(True)


def _with_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def one_thread():
    """For long runs of small steps, whose threads would mostly wait for a busy core."""
    yield from _with_threads(1)


@pytest.fixture
def three_threads():
    yield from _with_threads(3)


@pytest.fixture(params=["replay", "native"])
def backend(request, monkeypatch):
    """Run a test once on each backend."""
    monkeypatch.setenv("ABELE_BACKEND", request.param)
    return request.param
