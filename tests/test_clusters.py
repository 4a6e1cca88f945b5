"""Real processes under the launchers, schedulers and limits of clusters."""

import importlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import pytest
import torch
from harness import (
    Child,
    assert_same_run,
    checkpoints,
    cli,
    config,
    execute,
    fit,
    free_port,
    isolated,
    job,
    losses,
    on_ranks,
    saved_steps,
    start,
)

import tpuloop
from tpuloop.backends import determinism
from tpuloop.distributed import group
from tpuloop.distributed.group import agree_on_attempt

AUTO = "train.compile=auto", "parallel.processes=auto"


@pytest.mark.core
def test_hooks_and_a_resume_see_what_auto_means(capsys):
    fit("train.steps=2", scheduler=None)
    engine = tpuloop.Engine(config(scheduler=None), "train.steps=2", *AUTO)
    assert engine.config.train.compile is False and engine.config.parallel.processes == 1
    engine.fit()
    out = capsys.readouterr().out
    assert "Resumed" in out and "Changed" not in out
    on_xla = tpuloop.Engine(config(device="xla"), *AUTO).config
    assert on_xla.train.compile is True and on_xla.parallel.processes == 1


@pytest.mark.core
def test_deterministic_holds_during_the_run_and_no_longer(capsys):
    class Unrepeatable(jobs.Job):
        def after_step(self):
            if self.state.step == 2:
                torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))

    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        Unrepeatable(config(train__deterministic=True, checkpoint__every_steps=1)).fit()
    assert not torch.are_deterministic_algorithms_enabled()
    assert Unrepeatable(config()).fit().step == 12
    out = capsys.readouterr().out
    assert "train.deterministic was True and is now False" in out


@pytest.mark.core
def test_device_tpu_is_refused_where_there_is_none():
    result = cli("train", job(device="tpu"))
    assert result.code == 2 and "this host has no TPU" in result.err and not Path("run").exists()


@pytest.mark.xla
def test_one_process_with_a_schedulers_variables_runs_spmd_and_does_so_again():
    def twice():
        for steps in (1, 2):
            fit(f"train.steps={steps}", "device=xla", data__eval=None)
        return (checkpoints()[-1] / "manifest.json").read_text()

    preset = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert "SPMD over 2 devices" in isolated(twice, env={**preset, "CPU_NUM_DEVICES": 2})
    assert saved_steps() == [1, 2]


class Dies(jobs.Job):
    """Rank 1 dies at step 4 and rank 0 at step 8, once each."""

    def after_step(self):
        mark = Path(f"died-{self.rank}")
        if self.state.step == 8 - 4 * self.rank and not mark.exists():
            mark.touch()
            jobs.finish_saving()
            os.kill(os.getpid(), signal.SIGKILL)


def two_hosts(*overrides, faults=("none", "none")):
    """As Kubeflow starts them: one process on each, with RANK but no LOCAL_RANK."""
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    hosts = [
        start("train", "job.yaml", *overrides, env={**env, "RANK": rank, "FAULT": fault})
        for rank, fault in enumerate(faults)
    ]
    return [host.wait() for host in hosts]


def test_torchrun_restarts_the_ranks_after_each_of_two_kills():
    name = job(checkpoint__every_steps=3)
    on_ranks(2, "train", name, "run_dir=straight").ok()
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    where = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    command = "--max-restarts=2", "-m", "tpuloop.train", name, "engine=test_clusters.Dies"
    out = execute(*launcher, *where, "--local-addr=127.0.0.1", *command).wait().ok().out
    assert "Resumed at step 3" in out and "Resumed at step 6" in out
    assert_same_run("straight", "run")


@pytest.mark.core
def test_new_ranks_agree_on_an_attempt_whatever_the_dead_ones_left_behind():
    store = torch.distributed.HashStore()
    for attempt in (1, 2, 3):
        with ThreadPoolExecutor(3) as pool:  # rank 0 comes last
            agreed = [pool.submit(agree_on_attempt, store, rank, 3) for rank in (2, 1, 0)]
            assert [each.result(30) for each in agreed] == [attempt] * 3
        store.add("tpuloop/tickets", 1)  # a rank that died while it waited


def test_each_host_starts_its_own_ranks_and_all_hear_of_a_death():
    job(checkpoint__every_steps=3)
    results = two_hosts("parallel.processes=2", faults=("none", "kill step 5 3"))
    assert [result.code for result in results] == [175, 175] and saved_steps() == [3]
    assert all("rank 3 was killed by SIGKILL" in result.err for result in results)
    assert "CPU, 4 processes" in results[0].out and results[1].out == ""
    assert list(losses()) == [1, 2, 3, 4]


def test_a_pods_hosts_meet_in_the_runtimes_order_and_again():
    """The host that the environment puts first need not be the runtime's rank 0."""

    def host(rank):
        def never():
            raise AssertionError("the environment names the place")

        first = group.meet_pod(rank, 2, never).all_gather(os.environ["MEGASCALE_SLICE_ID"])
        print(first, group.meet_pod(rank, 2, never).all_gather(rank))

    env = {"MEGASCALE_NUM_SLICES": 2, "MEGASCALE_COORDINATOR_ADDRESS": "127.0.0.1:8080"}
    env |= {"MASTER_PORT": free_port(), "TPU_WORKER_HOSTNAMES": "localhost"}
    hosts = [Child(lambda n=n: host(1 - n), {**env, "MEGASCALE_SLICE_ID": n}) for n in range(2)]
    assert [each.wait().ok().out for each in hosts] == ["['1', '0'] [0, 1]\n"] * 2

    with pytest.raises(tpuloop.ConfigError, match="several slices, and nothing says where"):
        group.meet_pod(1, 2, lambda: "localhost")


def test_a_rank_without_a_meeting_place_is_told_what_to_set():
    result = cli("train", job(), env={"RANK": 1, "WORLD_SIZE": 2})
    assert result.code == 2 and "MASTER_ADDR is not set" in result.err


def test_under_torchrun_a_signal_says_how_long_the_save_may_take():
    result = cli("train", job(), env={"FAULT": "term step 2", "TORCHELASTIC_RUN_ID": "none"})
    assert result.code == 143 and "torchrun kills its ranks 30 s after" in result.err


class Wide(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.zeros(2**17), 0


def stacked(samples):
    return torch.stack([row for row, _ in samples]), torch.zeros(len(samples), dtype=torch.long)


@pytest.mark.core
@pytest.mark.parametrize("collate", [None, "test_clusters.stacked"])
def test_a_full_dev_shm_is_named_with_the_ways_out(collate):
    mount = "mount -t tmpfs -o size=2m tmpfs /dev/shm"
    if sys.platform != "linux" or subprocess.run(f"unshare -rm {mount}", shell=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    data = {"train": {"_target_": "test_clusters.Wide"}, "batch_size": 8, "collate": collate}
    name = job(data={**data, "workers": 1}, parallel__timeout_s=60)
    command = f"{mount} && exec {sys.executable} -m tpuloop.train {name}"
    result = execute("unshare", "-rm", "sh", "-c", command).wait()
    assert result.code == 1 and "filled /dev/shm, which holds 2 MB" in result.err, result.err


class Ragged(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.ones(index + 1), 0


class Counting(torch.nn.Module):
    """It compiles with a back end that only counts, which takes no time."""

    graphs = 0

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))

    def forward(self, rows):
        return rows.sum(1, keepdim=True) * self.weight

    def compile(self, **options):
        def count(graph, _inputs):
            Counting.graphs += 1
            return graph

        super().compile(**options, backend=count)


@pytest.mark.core
def test_dynamo_compiles_more_than_8_shapes_and_warns_past_its_limit():
    def train():
        data = {"train": {"_target_": "test_clusters.Ragged"}, "batch_size": 1}
        changes = {"model": {"_target_": "test_clusters.Counting"}, "data": data}
        fit("train.compile=true", "run_dir=all", **changes)
        dynamo = importlib.import_module("torch._dynamo")  # whose config cannot be pickled
        print("graphs:", Counting.graphs, "limit:", dynamo.config.recompile_limit)
        dynamo.reset()
        dynamo.config.recompile_limit = 2
        fit("train.compile=true", **changes)

    result = Child(train).wait().ok()
    assert "graphs: 10 limit: 8" in result.out
    assert result.err.count("warning: torch.compile has met more shapes than its limit") == 1


@pytest.mark.core
def test_auto_determinism_is_strict_only_in_attention_and_names_the_rest(monkeypatch, capsys):
    name, seen = "_scaled_dot_product_flash_attention_for_cpu_backward", []
    monkeypatch.setattr(determinism, "ATTENTION", [*determinism.ATTENTION, name])

    real = torch.use_deterministic_algorithms
    monkeypatch.setattr(
        torch, "use_deterministic_algorithms", lambda *a, **k: seen.append(k) or real(*a, **k)
    )
    query = torch.randn(1, 1, 4, 8, requires_grad=True)

    def gradient():
        attended = torch.nn.functional.scaled_dot_product_attention(query, query, query)
        return torch.autograd.grad(attended.square().sum(), query)[0]

    with determinism.where_possible():
        inside = gradient()
        for _ in range(2):
            torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
    assert torch.equal(inside, gradient()) and not torch.are_deterministic_algorithms_enabled()
    assert [each["warn_only"] for each in seen] == [True, False, True, False]
    assert capsys.readouterr().err.count("put_ has no deterministic kernel") == 1
    assert tpuloop.Engine(config(device="cuda")).config.train.deterministic == "auto"
    assert tpuloop.Engine(config()).config.train.deterministic is False
