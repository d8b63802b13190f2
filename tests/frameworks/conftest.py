"""`make test-long` runs these in processes of their own, since frameworks change global state."""

import pytest


@pytest.fixture(autouse=True)
def small_steps(one_thread, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
