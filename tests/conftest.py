import importlib.util
import os

import harness
import pytest

HAS_XLA = importlib.util.find_spec("torch_xla") is not None


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and not HAS_XLA:
        if os.environ.get("TPULOOP_REQUIRE_XLA"):
            pytest.fail("torch_xla is not installed")
        pytest.skip("torch_xla has no wheel for this machine")


@pytest.fixture(params=["cpu", pytest.param("xla", marks=pytest.mark.xla)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test works in a folder of its own, and leaves no process behind."""
    monkeypatch.chdir(tmp_path)
    yield
    harness.kill_leftovers()
