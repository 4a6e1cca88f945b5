"""What was compiled comes back in a later launch, and a bad cache costs only the time."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import stores
import torch
from harness import assert_same_run, fit, isolated, tpu_host

import tpuloop
from tpuloop.backends import compile_cache
from tpuloop.backends.base import compile_in_place
from tpuloop.backends.compile_cache import CompileCache
from tpuloop.state import State


def launch(location, made=(), job="job"):
    """As a compiler that makes some files would see it. Returns those that it found."""
    with contextlib.closing(CompileCache(str(location), job)) as cache:
        cache.fetch()
        found = {path.name: path.read_text() for path in cache.folder.glob("made/*")}
        for name in made:
            (cache.folder / "made").mkdir(exist_ok=True)
            (cache.folder / "made" / name).write_text(name * 100)
    shutil.rmtree(cache.folder / "made", ignore_errors=True)
    return found


def test_only_whole_entries_are_used_and_damaged_ones_are_replaced(capsys):
    launch("cache", ["a", "b", "c", "half.tmp"])
    cut, changed, _ = sorted(Path("cache").glob("*/*"), key=Path.read_bytes)
    cut.write_bytes(cut.read_bytes()[:-1])
    changed.write_bytes(changed.read_bytes()[:-1] + b"?")
    assert launch("cache", ["a", "b"]) == {"c": "c" * 100}
    assert capsys.readouterr().out.count("has incomplete entries") == 1
    assert launch("cache") == {name: name * 100 for name in "abc"}
    assert launch("cache", job="another") == {}


def test_a_cache_that_cannot_be_written_costs_one_warning(capsys):
    Path("cache").touch()
    assert fit("train.compile_cache=cache/inside").finished
    assert capsys.readouterr().err.count("a later launch may compile again") == 1
    with pytest.raises(tpuloop.ConfigError, match="should be a local path, gs://"):
        fit("train.compile_cache=nowhere://bucket/cache")


def test_the_default_cache_drops_the_jobs_that_ran_longest_ago(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compile_cache, "MOST_BYTES", 250)
    for name in "ab":
        launch("auto", [name], job=name)
    for folder in Path("tpuloop/compiled").iterdir():
        os.utime(folder, (0, 0))
    assert launch("auto", job="a")
    launch("auto", ["c"], job="c")
    assert [bool(launch("auto", job=name)) for name in "abc"] == [True, False, True]


def test_a_bucket_serves_another_machine_and_no_scratch_folder_stays(tmp_path):
    with stores.serving("s3", tmp_path) as port, stores.new_bucket("s3", port) as bucket:
        isolated(launch, bucket.url, ["a"], env=bucket.env)
        assert isolated(launch, bucket.url, env=bucket.env) == {"a": "a" * 100}

    def scratch():
        tempfile.tempdir = str(tmp_path)
        return CompileCache("cache", "job").folder

    killed = isolated(scratch)  # a fork ends with no exit handlers
    assert killed.exists() and isolated(scratch).exists() and not killed.exists()


def compiled_anew(run_dir):
    os.environ.pop("TORCHINDUCTOR_CACHE_DIR")
    os.environ.pop("TORCH_TPU_TIER2_COMPILATION_CACHE", None)
    device = "tpu" if "RIG_CHIPS" in os.environ else "cpu"
    fit(f"run_dir={run_dir}", device=device, train__compile=True, train__steps=3)
    if device == "tpu":
        shutil.rmtree(f"/dev/shm/torch_tpu_cache/{os.environ['TORCH_TPU_TIER2_COMPILATION_CACHE']}")
        return torch.tpu._get_cache_stats().num_compilations
    return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]


@pytest.mark.torchtpu
def test_by_default_a_later_launch_compiles_nothing_on_torchtpu(tmp_path):
    env = tpu_host(XDG_CACHE_HOME=tmp_path)
    first, second = (isolated(compiled_anew, name, env=env) for name in "ab")
    assert first > 10 and second == 0
    assert_same_run("a", "b")


@pytest.mark.parametrize(("rules", "graphs"), [(1, 0), (2, 1)])
def test_a_sequential_is_compiled_unless_its_run_began_without_that(rules, graphs):
    def count():
        model, state, found = torch.nn.Sequential(torch.nn.Linear(2, 2)), State(), []
        state.rules = rules
        compile_in_place(model, state, backend=lambda graph, _: found.append(graph) or graph)
        model(torch.ones(2))
        return len(found)

    assert isolated(count) == graphs
