import pytest


@pytest.fixture(autouse=True)
def small_steps(one_thread):
    """Every step here is tiny."""
