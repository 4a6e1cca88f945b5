"""What a pod's hosts must agree on.

XLA's CPU device cannot span processes. So each host here runs real SPMD on two devices of its own,
and is told that it is one of two. They meet as a pod's hosts do, but share no gradients.
"""

import functools
import io
import os
import random
import re
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
from harness import Child, assert_same, config, free_port
from torch.utils.data import default_collate

import tpuloop
from tpuloop.backends import open_layout
from tpuloop.backends.base import Backend
from tpuloop.distributed.group import Group
from tpuloop.values import flatten

pytestmark = pytest.mark.xla


def on_pod(work, status=0):
    """Runs `work(rank)` on two hosts that have a scheduler's variables. Returns what they print."""

    def host(rank):
        import torch_xla.runtime as xr

        xr.process_count, xr.process_index = lambda: 2, lambda: rank
        work(rank)

    env = {"CPU_NUM_DEVICES": 2, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
    env["MASTER_PORT"] = free_port()
    # A TPU numbers its hosts in an order of its own.
    hosts = [Child(functools.partial(host, rank), {**env, "RANK": 1 - rank}) for rank in (0, 1)]
    results = [each.wait() for each in hosts]
    assert [result.code for result in results] == [status] * 2, results
    return results


def pod_job(run_dir, **changes):
    plain = {"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1}, "scheduler": None}
    plain |= {"device": "xla", "engine": None, "data__eval": None, "train": {"steps": 1}}
    return config(run_dir=run_dir, model__width=8, **plain | changes)


def with_extra(make):
    def collate(samples):
        return *default_collate(samples), {"extra": make(int(os.environ["RANK"]))}

    return collate


class Ignoring(tpuloop.Engine):
    def loss(self, batch):
        return super().loss(batch[:2])

    def metrics(self, batch):
        return {"inputs": batch[0], "labels": batch[1]}


WITH_EVAL = {"data__eval": config()["data"]["eval"]}
VALUE = r"batch\[2\]\['extra'\] differs between rank 0 and rank 1"
REFUSED = [
    (lambda _: torch.rand(()), VALUE),  # mixup's share
    (lambda _: random.random(), VALUE),
    (lambda host: torch.tensor([5, 5 + host]), VALUE),
    (lambda host: np.float32(host), VALUE),
    (lambda host: "ab"[host], VALUE),
    (lambda host: [torch.full((2,), host) for _ in range(4)], r"\['extra'\]\[0\] differs"),
    (lambda host: torch.zeros(4, 3 + host), r"shape \[4, 4\] on rank 0, but .* \[4, 3\] on rank 1"),
    (lambda host: torch.zeros(4).to([torch.int32, torch.float32][host]), "float32 .* but .*int32"),
    (lambda host: {"mask": torch.ones(4)} if host else {}, r"'mask'\] is a .* missing on rank 1"),
]


def harmless(host):
    """Values that are equal, or have a row for each of a host's four samples."""
    equal = torch.ones(3), torch.tensor(0.5), 7, "task", None
    return *equal, torch.rand(4, 2), [f"file-{host}-{n}" for n in range(4)], np.arange(4) + host


def check_batches(rank):
    import torch_xla.debug.metrics as met

    layout = open_layout("xla", False, Group())
    torch.manual_seed(rank), random.seed(rank)
    for make, message in REFUSED:
        batch = flatten(with_extra(make)([jobs.Points()[index] for index in range(4)]))
        (sent,) = Backend(layout, layout.group, 0).to_device(iter([batch.tensors]), 4, False)
        with pytest.raises(tpuloop.ConfigError, match=message):
            layout.check_batch(batch._replace(tensors=sent))

    engine = Ignoring(
        pod_job("run", **WITH_EVAL, data__collate=with_extra(harmless)),
        "train.steps=2",
        "data.workers=1",
    )
    assert engine.fit().step == 2 and (engine.rank, engine.world_size) == (rank, 2)
    points, before = jobs.Points(11, noise=0.0), met.metric_data("CompileTime")[0]
    scores = engine.predict(points)
    assert met.metric_data("CompileTime")[0] == before
    assert_same(list(scores.values()), default_collate([points[n] for n in range(11)]))


class Writing(tpuloop.Engine):
    def save_extras(self, folder):
        self.write(self.state.model)
        (folder / "note.txt").write_text("written")


def check_save_extras(rank):
    import torch_xla.core.xla_model as xm

    engine = Writing(pod_job("extras"))  # not sharded: here both hosts would write every shard
    engine.write = lambda model: (repr(model), model.head.weight.shape, model.state_dict())
    engine.fit()
    assert [path.read_text() for path in Path("extras").rglob("note.txt")] == ["written"]

    layout, whole = open_layout("xla", True, Group()), torch.ones(3).to("xla")
    model = jobs.Net(width=8)
    layout.place(model)
    for read in (
        lambda: torch.save(model.state_dict(), io.BytesIO()),
        lambda: xm.save(model.state_dict(), io.BytesIO()),
        lambda: model.head.weight.to(device="cpu"),
        lambda: torch.empty(3, 8).copy_(model.head.weight),
        lambda: print(model.head.weight),
        lambda: whole.sum().item(),
    ):
        with pytest.raises(tpuloop.ConfigError, match="hook reads"), layout.on_one_rank("hook"):
            read()
    with layout.on_one_rank("hook"):
        assert whole.tolist() == [1, 1, 1]
        engine.write(model)


class Lopsided(tpuloop.Engine):
    """Rank 1 alone does something that replay cannot repeat."""

    scale = 1.0

    def setup(self):
        if self.rank == 1 and self.config.params["way"] == "hook":
            self.state.optimizer.register_step_post_hook(lambda *_: None)

    def loss(self, batch):
        jobs.TRACES.append(1)
        if self.rank == 1 and self.config.params["way"] == "draw":
            random.random()
        return super().loss(batch) * self.scale

    def after_step(self):
        if self.rank == 1 and self.config.params["way"] == "change":
            self.scale += 0.5


def check_replay(_rank):
    """Each host notes the steps that ran a captured graph."""
    import torch_xla

    run_graph, captured = torch_xla._XLAC._run_cached_graph, []

    def noting(*arguments):
        captured.append(engine.state.step + 1)
        return run_graph(*arguments)

    torch_xla._XLAC._run_cached_graph = noting
    for way in ("none", "draw", "hook", "change"):
        changes = {"train": {"steps": 9, "compile": True}, "params": {"way": way}}
        engine = Lopsided(pod_job(way, **changes))
        engine.fit()
        print(f"{way}: {captured}, {len(jobs.TRACES)} traces")
        jobs.TRACES.clear()
        captured.clear()


def test_hosts_refuse_batches_and_reads_that_would_split_their_one_program():
    on_pod(lambda rank: (check_batches(rank), check_save_extras(rank)))


@pytest.mark.parametrize("key", ["data__collate", "data__eval_collate"])
def test_such_a_batch_stops_all_hosts_in_training_or_in_an_eval(key):
    collates = {"data__collate": with_extra(harmless), key: with_extra(REFUSED[0][0])}
    results = on_pod(lambda _: Ignoring(pod_job("run", **WITH_EVAL, **collates)).fit(), status=2)
    assert re.search(VALUE, results[0].err + results[1].err)


def test_save_extras_that_reads_sharded_weights_stops_all_hosts():
    def work(_rank):
        engine = Writing(pod_job("run", parallel__shard=True))
        engine.write = lambda model: model.head.weight.cpu()
        engine.fit()

    assert "save_extras reads a tensor" in "".join(each.err for each in on_pod(work, status=2))


def test_hosts_give_up_replay_together():
    first, second = on_pod(check_replay)
    said = [
        [line for line in host.out.splitlines() if "traces" in line] for host in (first, second)
    ]
    assert said[0] == said[1]
    assert said[0] == [
        "none: [1, 2, 3, 4, 5, 6, 7, 8, 9], 4 traces",
        "draw: [], 9 traces",
        "hook: [], 9 traces",
        "change: [1, 2, 3, 4], 9 traces",
    ]
    assert "because on rank 1 it draws random numbers" in first.err
    assert first.err.count("will be traced every time, because on ") == 3
