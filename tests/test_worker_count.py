"""The default number of workers follows the cost of the samples, and changes no result."""

import os
from pathlib import Path

import jobs
import pytest
import torch
from harness import assert_same_run, cli, job

from tpuloop.data.workers import WorkerCount
from tpuloop.values import flatten

pytestmark = pytest.mark.core


@pytest.fixture
def large_host(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
    monkeypatch.setattr(os, "sysconf", lambda _: 2**30)
    monkeypatch.setattr("tpuloop.data.workers.MEMORY_LIMIT", Path("absent"))


def after_steps(count, making_s, waited_s, limit=16):
    count.start(limit, can_restart=True)
    batch = flatten(torch.zeros(3))
    count.making_times.append(making_s)
    for _ in range(100):
        if count.observe([batch], waited_s):
            count.start(limit, can_restart=True)
    return count


@pytest.mark.parametrize(
    ("setting", "making_s", "waited_s", "limit", "count", "advice"),
    [
        (None, 0.0005, 1, 16, 0, None),
        (None, 0.05, 0, 16, 2, "Raise"),
        (None, 0.05, 1, 16, 6, "More workers help only"),
        (None, 0.05, 1, 1, 2, "One worker reads a stream"),
        (2, 0.0005, 1, 16, 2, "set data.workers: 0"),
        (2, 0.05, 1, 16, 2, "Raise data.workers (now 2)"),
        (0, 0.05, 1, 16, 0, "Raise data.workers (now 0)"),
    ],
)
def test_the_count_and_the_advice(setting, making_s, waited_s, limit, count, advice, large_host):
    found = after_steps(WorkerCount(setting, usual=2), making_s, waited_s, limit)
    assert found.count == count
    assert advice in found.advice() if advice else found.advice() is None


@pytest.mark.parametrize(("limit", "count"), [("max", 6), (str(2**20), 2)])
def test_workers_are_added_only_within_a_containers_memory(limit, count, large_host, monkeypatch):
    Path("memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr("tpuloop.data.workers.MEMORY_LIMIT", Path("memory.max"))
    assert after_steps(WorkerCount(None, usual=2), making_s=0.05, waited_s=1).count == count


class Watched(jobs.Points):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() is None:
            Path("in the training process").touch()
        return super().__getitem__(index)


@pytest.mark.xla
def test_cheap_samples_leave_the_workers_and_the_run_is_the_same():
    Path("lenient.py").write_text(
        "import jobs\nfrom tpuloop.data import workers\n"
        "workers._CHEAP_S = 100\nclass Job(jobs.Job): pass"
    )
    changes = {"engine": "lenient.Job", "data__train": {"_target_": "test_worker_count.Watched"}}
    name = job(**changes, device="xla", train__steps=20, train__compile=True, data__eval=None)
    cli("train", name, "run_dir=straight", "data.workers=2").ok()
    assert not Path("in the training process").exists()
    assert "warning" not in cli("train", name, "data.workers=null").ok().err
    assert Path("in the training process").exists()
    assert_same_run("straight", "run")
