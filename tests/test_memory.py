"""A run says what each chip holds, and what to change when that is too much."""

import re
import resource
import shutil
from pathlib import Path

import jobs
import psutil
import pytest
import torch
from harness import cli, config, fit, job
from torch import nn

import tpuloop
import tpuloop.cli

SIZES = r"([\d,]+) bytes of weights, ([\d,]+) of gradients and ([\d,]+) of optimizer state"


def sizes(text):
    return [[int(each.replace(",", "")) for each in found] for found in re.findall(SIZES, text)]


class Mixed(jobs.Job):
    def build_model(self):
        model = jobs.Net(norm=True)
        model.head.bias.requires_grad_(False)
        return model

    def setup(self):
        self.teacher = self.place(nn.Linear(5, 5).half().requires_grad_(False))


@pytest.mark.core
@pytest.mark.parametrize(
    "optimizer",
    [
        {"_target_": "torch.optim.AdamW", "amsgrad": True, "fused": True},
        {"_target_": "torch.optim.SGD"},
        {"_target_": "torch.optim.SGD", "momentum": 0.9},
        {"_target_": "torch.optim.Adafactor"},
        {"_target_": "torch.optim.NAdam"},
        {"_target_": "torch.optim.Adagrad"},
    ],
)
def test_the_bytes_are_those_that_the_run_then_holds(optimizer, capsys):
    engine = Mixed(config(engine=None, optimizer=optimizer, train__steps=1))
    state = engine.fit()
    weights = [*state.model.state_dict().values(), *engine.teacher.parameters()]
    trained = [each for each in state.model.parameters() if each.requires_grad]
    moments = [t for values in state.optimizer.state.values() for t in values.values() if t.dim()]
    expected = [sum(t.nbytes for t in tensors) for tensors in (weights, trained, moments)]
    assert sizes(capsys.readouterr().out) == [expected]


class OwnSgd(torch.optim.SGD):
    steps = 0

    def step(self):
        OwnSgd.steps += 1


def test_an_optimizer_of_ones_own_is_not_run_to_count_it(capsys):
    fit(optimizer={"_target_": OwnSgd}, train__steps=2)
    assert OwnSgd.steps == 2 and "and the state of OwnSgd" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "overrides"),
    [pytest.param(1, ["device=xla"], marks=pytest.mark.xla), (2, ["parallel.processes=2"])],
)
def test_verify_gives_the_bytes_that_so_many_chips_then_print(line, overrides):
    name = job(train__steps=1, data__eval=None)
    planned = sizes(cli("verify", name, "--chips", 2, "--steps", 0, "model._meta_=true").ok().out)
    real = cli("train", name, "parallel.shard=true", *overrides, env={"CPU_NUM_DEVICES": 2}).ok()
    assert planned[0] == [372, 372, 744] and sizes(real.out) == [planned[line]] != [planned[0]]
    assert "on each of 3 devices" in cli("verify", name, "--chips", 3, "--steps", 0).err


def vast():
    return nn.Linear(2**20, 2**20, bias=False, device="meta")


def test_verify_sizes_up_a_model_that_no_host_could_hold():
    result = cli("verify", job(model={"_target_": "test_memory.vast"}), "--chips", 8, "--steps", 0)
    assert sizes(result.ok().out)[1] == [2**39, 2**39, 2**40]


def cap_memory(more):
    limit = psutil.Process().memory_info().vms + more
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


class Huge(jobs.Job):
    def build_model(self):
        model, size = jobs.Net(), psutil.Process().memory_info().vms // 4  # never touched
        model.parts = nn.ParameterList(torch.empty(size // 8) for _ in range(8))
        cap_memory(2**28)
        return model


def test_a_state_that_cannot_fit_is_refused_before_anything_is_written():
    result = cli("train", job(engine="test_memory.Huge"))
    assert result.code == 2 and "before any activations, and has" in result.err
    assert "train.accumulate" not in result.err and not Path("run").exists()


class Greedy(jobs.Job):
    """Its activations grow with the square of a micro-batch: 4 GiB for 8 rows."""

    def setup(self):
        (torch.ones(2, device=self.device) + 1).cpu()  # so that the runtime has its threads
        cap_memory(3 * 2**30)

    def waste(self, inputs):
        tall = inputs.repeat(2**12, 1)
        square = (tall @ tall.T).tanh()
        return 0 * (square @ tall + square.T @ tall).mean()

    def loss(self, batch):
        return super().loss(batch) + self.waste(batch[0])

    def metrics(self, batch):
        return {"waste": self.waste(batch[0]).expand(len(batch[0]))}


def test_a_real_lack_of_memory_is_one_message_whose_first_override_helps(device):
    name = job(device=device, engine="test_memory.Greedy", train__steps=1, data__eval=None)
    result = cli("train", name, env={"MALLOC_ARENA_MAX": 2})
    assert result.code == 1 and "Traceback" not in result.err, result.err
    assert result.err.count("ran out of memory in training") == 1
    overrides = re.findall(r"^  \d\. (\S+)", result.err, re.M)
    assert overrides == ["train.accumulate=2", "train.recompute=true", "train.precision=bf16"]
    assert "It can go up to 8." in result.err
    cli("train", name, "train.accumulate=8", *overrides[1:2], env={"MALLOC_ARENA_MAX": 2}).ok()


class Says(jobs.Job):
    def metrics(self, batch):
        raise self.config.params["error"]


def test_the_advice_fits_the_job_and_other_errors_pass():
    def fail(error, *overrides):
        Says(config(engine=None, params={"error": error}), "train.steps=1", *overrides).fit()

    with pytest.raises(torch.OutOfMemoryError, match=r"in an eval.*\n.*\n  1. eval.batch_size=4 "):
        fail(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"))
    assert tpuloop.load("run")["step"] == 1
    with pytest.raises(tpuloop.Error, match=r"eval\.batch_size=4"):
        Says(
            config(engine=None, params={"error": torch.OutOfMemoryError("out of memory")})
        ).evaluate()
    with pytest.raises(tpuloop.Error, match="No setting would help"):
        fail(ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer"), "eval.batch_size=1")
    with pytest.raises(RuntimeError, match=r"^RESOURCE_EXHAUSTED: quota"):
        fail(RuntimeError("RESOURCE_EXHAUSTED: quota exceeded"))


def test_a_disk_that_would_fill_is_named_at_the_start(monkeypatch, capsys):
    usage = shutil.disk_usage(".")._replace(free=3 * 1116 + 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    fit("run_dir=few", checkpoint__keep_last=1, eval__best="eval/loss")
    assert "warning" not in capsys.readouterr().err
    fit()
    assert "4 checkpoints of 1.12kB at once, and has room for 3" in capsys.readouterr().err
