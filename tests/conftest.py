import gc
import importlib.util
import multiprocessing.forkserver
import os
import shutil

import harness
import pytest

HAS_XLA = importlib.util.find_spec("torch_xla") is not None


def pytest_collection_finish():
    gc.freeze()  # all that was imported, which each collection would scan again


def pytest_unconfigure():
    if harness.TPU_CACHE.name.endswith(f"-{os.getpid()}"):  # and not in xdist's workers
        for folder in harness.TPU_CACHE.parent.glob(f"{harness.TPU_CACHE.name}*"):
            shutil.rmtree(folder, ignore_errors=True)


def pytest_runtest_setup(item):
    wants_xla = item.get_closest_marker("xla") and not item.get_closest_marker("imports_xla")
    harness.preloads_xla = bool(wants_xla)
    if item.get_closest_marker("torchtpu") and not harness.HAS_RIG:
        if os.environ.get("TPULOOP_REQUIRE_TORCHTPU"):
            pytest.fail("the TorchTPU rig is not installed")
        pytest.skip("TorchTPU has an environment of its own: make test-torchtpu")
    if item.get_closest_marker("xla") and not HAS_XLA:
        if os.environ.get("TPULOOP_REQUIRE_XLA"):
            pytest.fail("torch_xla is not installed")
        pytest.skip("torch_xla has no wheel for this machine")


@pytest.fixture(params=["cpu", harness.ON_XLA, harness.ON_TORCHTPU])
def device(request, monkeypatch):
    if request.param == "tpu":  # the processes that the test starts find a chip
        multiprocessing.forkserver.ensure_running()  # which the server must not
        for name, value in harness.tpu_host().items():
            monkeypatch.setenv(name, value)
    return request.param


@pytest.fixture(autouse=True)
def own_folder(tmp_path, tmp_path_factory, monkeypatch):
    """Each test works in a folder of its own, and leaves no process behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    yield
    harness.kill_leftovers()
