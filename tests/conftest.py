import signal

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keep the tests away from the user's cache and device pool."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ABELE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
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


@pytest.fixture(params=["replay", "native"])
def backend(request, monkeypatch):
    """Run a test once on each backend."""
    monkeypatch.setenv("ABELE_BACKEND", request.param)
    return request.param
