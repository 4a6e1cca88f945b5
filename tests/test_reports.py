"""What a run says, records and draws."""

import inspect
import json
import os
import re
import signal
import time
from pathlib import Path

import jobs
import pytest
import torch
from harness import (
    Child,
    checkpoints,
    cli,
    config,
    fit,
    isolated,
    job,
    losses,
    rows_with_speed,
    run_command,
)

import tpuloop
from tpuloop.cli import main


def killed_twice(*settings):
    name = job(checkpoint__every_steps=4, eval__every_steps=4)
    for step in (7, 11):
        assert cli("train", name, *settings, env={"FAULT": f"kill step {step}"}).code < 0
    return cli("train", name, *settings).ok().out


def test_the_start_and_the_end_say_what_happened_across_restarts():
    out = killed_twice("train.accumulate=2")
    assert "Training on CPU: 93 parameters" in out
    assert "12 steps of 8 samples (2 micro-batches x 4), with 40 samples in an epoch" in out
    assert re.search(r"step 9/12: loss \S+ lr \S+ grad_norm \S+ \S+ samples/s, \S+ left", out)
    assert f"Checkpoint: {checkpoints()[-1].absolute()}" in out
    accounts = "training .* compiling .* data .* eval .* saving .* steps redone .* \\(4 or more\\)"
    assert re.search(f"Time over 3 launches: {accounts}", out)
    spent = [json.loads((path / "manifest.json").read_text())["seconds"] for path in checkpoints()]
    assert 0 < spent[0]["training"] < spent[1]["training"] < spent[2]["training"]


def points(tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("run/tensorboard").Reload().Scalars(tag)
    return [event.step for event in events], [event.value for event in events]


def test_tensorboard_reads_one_uninterrupted_run():
    killed_twice("log.to=[tensorboard]")
    steps, values = points("train/loss")
    assert steps == list(range(1, 13)) and values == pytest.approx(list(losses().values()))
    assert points("eval/loss")[0] == [4, 8, 12]


def test_tensorboard_turned_on_later_gets_the_earlier_points():
    fit("train.steps=5")
    fit("log.to=[tensorboard]")
    assert points("train/loss")[0] == list(range(1, 13))


class Tracker:
    def __init__(self, note):
        self.start = lambda step: note(("start", step))
        self.log = lambda step, values: note({"step": step, **values})
        self.close = lambda: note("close")


@pytest.mark.core
def test_a_tracker_hears_where_the_launch_starts_and_every_row():
    fit("train.steps=5")
    heard = []
    fit(log__to=[{"_target_": Tracker, "note": heard.append}])
    assert heard == [("start", 5), *rows_with_speed()[6:], "close"]
    with pytest.raises(tpuloop.ConfigError, match="Did you mean tensorboard"):
        fit("log.to=[tensorbord]")


def test_plot_draws_each_metric_and_marks_restarts(capsys):
    killed_twice()
    fit("run_dir=_costs $5$")
    for name in ("curves.png", "curves.svg"):
        assert main(["plot", "run", "_costs $5$", "-o", name]) == 0
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    drawing = Path("curves.svg").read_text()
    for text in ("train/loss", "train/lr", "eval/loss", "eval/accuracy", "_costs $5$", "restart"):
        assert f">{text}</text>" in drawing
    assert ">speed/samples_per_s</text>" in drawing and ">train/grad_norm</text>" in drawing
    assert drawing.count("stroke-dasharray") == 2 * 6 + 1  # in each panel, and in the legend
    assert main(["plot", "nowhere"]) == 2 and "is it a run folder" in capsys.readouterr().err
    Path("run/metrics.jsonl").unlink()
    assert main(["plot", "run"]) == 2 and "next launch writes it" in capsys.readouterr().err
    Path("_costs $5$/metrics.jsonl").unlink()
    fit("run_dir=_costs $5$")
    assert main(["plot", "_costs $5$"]) == 0


def test_one_setting_captures_a_profile(device):
    out = cli("train", job(device=device, log__profile=[3, 4])).ok().out
    found = [path for path in Path("run/profile/steps-3-4/rank-0").rglob("*") if path.is_file()]
    assert "The profile is in" in out and found
    if device == "cpu":
        events = json.loads(found[0].read_text())["traceEvents"]
        assert sum(event["name"].startswith("Optimizer.step") for event in events) == 2
    else:
        assert any(path.name.endswith(".xplane.pb") for path in found)


class Slow(jobs.Job):
    def loss(self, batch):
        inputs, labels = batch
        loss = super().loss((inputs[:, :6], labels))
        if self.config.params["why"] == "read" and self.state.step % 5 == 4:
            print(f"{loss.item():.2f}")
        if self.config.params["why"] == "fallback":
            loss = loss + 0 * torch.median(inputs)
        return loss


def growing(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return torch.nn.functional.pad(inputs, (0, int(inputs[0, 0] * 1024) // 16)), labels


@pytest.mark.xla
def test_on_xla_each_cause_of_slowness_is_warned_about_once():
    def train():
        import contextlib
        import io

        said = {}
        for why in ("nothing", "read", "fallback", "shape"):
            data = {"data__shuffle": False, "data__train__length": 96, "data__eval": None}
            data["data__collate"] = growing if why == "shape" else None
            with contextlib.redirect_stderr(io.StringIO()) as err:
                Slow(config(device="xla", run_dir=why, params={"why": why}, **data)).fit()
            said[why] = [line for line in err.getvalue().splitlines() if "warning" in line]
        with contextlib.redirect_stderr(io.StringIO()) as err:  # replay reads constants back itself
            fit("train.steps=300", "train.compile=true", device="xla", log__every_steps=100)
        assert "warning" not in err.getvalue()
        return said

    said = isolated(train)
    assert [len(lines) for lines in said.values()] == [0, 1, 1, 1], said
    source, first = inspect.getsourcelines(Slow)
    line = first + next(number for number, text in enumerate(source) if ".item()" in text)
    assert f"test_reports.py, line {line}," in said["read"][0]
    assert "aten::median" in said["fallback"][0]
    assert "step 7: batch[0] changed its shape from [8, 8] to [8, 9]" in said["shape"][0]


class Sleepy(jobs.Points):
    def __getitem__(self, index):
        time.sleep(0.015)
        return super().__getitem__(index)


def test_a_loop_that_mostly_waits_for_data_says_so(capsys):
    fit("train.steps=40", data__train={"_target_": Sleepy})
    assert capsys.readouterr().err.count("waiting for data. Raise data.workers") == 1


@pytest.mark.core
def test_a_command_whose_reader_has_gone_ends_as_other_commands_do():
    fit("train.steps=2")

    def into_a_closed_pipe():
        reader, writer = os.pipe()
        os.dup2(writer, 1)
        os.close(reader)
        run_command(["inspect", "run"])

    result = Child(into_a_closed_pipe).wait()
    assert (result.code, result.err) == (128 + signal.SIGPIPE, "")
