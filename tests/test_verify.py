"""`tpuloop verify` passes a sound job, and names what is wrong with an unsound one."""

import os
import random
import re
import time

import jobs
import pytest
import torch
from harness import FRESH, cli, job


class Untracked(jobs.Job):
    def setup(self):
        self.scale = 1.0
        self.state.ignore("scale")

    def loss(self, batch):
        self.scale *= 0.9
        return super().loss(batch) * self.scale


class LooseScheduler(jobs.Job):
    def setup(self):
        self.decay = torch.optim.lr_scheduler.LambdaLR(self.state.optimizer, lambda n: 0.9**n)
        self.state.ignore("decay")

    def after_step(self):
        self.decay.step()


class Counting(jobs.Points):
    calls = 0

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        self.calls += 1
        return inputs + self.calls / 100, label


class Unseedable(jobs.Points):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + random.SystemRandom().random(), label


def data(name):
    return {"data__train": {"_target_": f"test_verify.{name}"}}


@pytest.mark.parametrize(("processes", "env"), [(1, FRESH), (2, {})])
def test_a_sound_job_passes_and_its_run_folder_is_not_touched(processes, env):
    result = cli("verify", job(), "--steps", 4, f"parallel.processes={processes}", env=env).ok()
    assert ("2 " in result.out.partition("Checked on CPU")[2]) == (processes == 2)
    assert "OK: steps 1 to 4 are bit-identical" in result.out
    assert "the eval gives loss" in result.out and "export writes model.safetensors" in result.out
    assert os.listdir() == ["job.yaml"]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            {"engine": "test_verify.Untracked"},
            ["resumes wrongly", "step 5, in the loss", "an ignored attribute"],
        ),
        (
            {"engine": "test_verify.LooseScheduler", "scheduler": None},
            ["resumes wrongly", "step 5, in the learning rate"],
        ),
        (data("Counting"), ["resumes wrongly", "step 5, in the batch", "keeps state"]),
        (data("Unseedable"), ["not repeatable", "step 1, in the batch", "from the system"]),
    ],
)
def test_an_unsound_job_fails_with_the_step_the_thing_and_the_cause(changes, said):
    result = cli("verify", job(**changes))
    assert result.code == 1, result.out + result.err
    assert all(text in result.out for text in said), result.out


def test_a_bad_config_is_exit_2():
    result = cli("verify", job(), "model.widht=3")
    assert result.code == 2 and "Did you mean width?" in result.err


class Timed(jobs.Job):
    def after_step(self):
        self.log(clock=time.time() % 1000)


def packed_mixture():
    import datasets

    def source(first):
        rows = [{"ids": [(first + n) % 11] * (1 + n % 5)} for n in range(60)]
        return datasets.Dataset.from_list(rows).to_iterable_dataset(2)

    def pack(batch):
        ids = [token for row in batch["ids"] for token in row]
        rows = [ids[start : start + 5] for start in range(0, len(ids) - 4, 5)]
        return {"ids": rows, "labels": rows}

    mixture = datasets.interleave_datasets([source(0), source(5)], [0.6, 0.4], seed=1)
    return mixture.map(pack, batched=True, batch_size=11).with_format("torch")


def test_a_logged_time_and_a_packed_mixture_of_streams_pass():
    changes = {**jobs.TOKENS, "data__train": {"_target_": "test_verify.packed_mixture"}}
    result = cli("verify", job(engine="test_verify.Timed", **changes), "--steps", 4).ok()
    assert "OK: steps 1 to 4" in result.out and "clock" in result.out


class WrongOnDevice(jobs.Job):
    """Has the right loss everywhere, and off the CPU twice the right gradient."""

    def loss(self, batch):
        loss = super().loss(batch)
        return loss if self.device.type == "cpu" else 2 * loss - loss.detach()


@pytest.mark.parametrize(
    ("device", "engine"),
    [
        pytest.param("xla", "test_verify.WrongOnDevice", marks=pytest.mark.xla),
        pytest.param("tpu", "jobs.Job", marks=pytest.mark.torchtpu),
    ],
    indirect=["device"],
)
def test_an_accelerators_first_step_is_compared_with_the_cpus(device, engine):
    name = job(device=device, engine=engine, train__compile="auto", data__eval=None)
    result = cli("verify", name, "--steps", 3)
    block = result.out.split("```")[1]
    assert f"torch_{device} " in block and "kill and resume: bit-identical" in block
    loss, norm = re.findall(r"first step, (?:loss|gradient norm): .* on the CPU \((.*)\)", block)
    is_wrong = engine != "jobs.Job"
    assert loss.startswith("within") and norm.startswith("NOT" if is_wrong else "within")
    assert result.code == is_wrong and ("FAILED" in result.out) == is_wrong


class BadEval(jobs.Job):
    def summarize(self, values):
        raise KeyError("scores")


class BadExport(jobs.Job):
    def save_extras(self, folder):
        (folder / "model.safetensors").touch()


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("engine=test_verify.BadEval", "KeyError: 'scores'"),
        ("engine=test_verify.BadExport", "the export failed"),
        ("run_dir=job.yaml/run", "cannot list"),
    ],
)
def test_what_would_fail_only_hours_later_fails_now(override, said):
    result = cli("verify", job(), override)
    assert result.code == 1 and said in result.err
