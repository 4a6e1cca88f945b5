"""What a save costs does not grow with the run."""

import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import jobs
import pytest
import torch
from harness import assert_same, checkpoints, cli, fit, job, on_ranks, rows, saved_steps
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuloop
from tpuloop.checkpoint import bucket, history
from tpuloop.checkpoint.manifest import StoredTensor
from tpuloop.checkpoint.run_folder import Lease, mount_warning, open_storage
from tpuloop.checkpoint.slices import HostSlice
from tpuloop.checkpoint.write import Writer
from tpuloop.cli import main
from tpuloop.report import metrics

pytestmark = pytest.mark.core


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(history, "SEGMENT_BYTES", 500)


def train(steps, *overrides):
    keep = {"every_steps": 4, "keep_last": None}
    return fit(f"train.steps={steps}", *overrides, checkpoint=keep, data__eval=None, scheduler=None)


def test_each_row_is_stored_once_and_any_checkpoint_brings_its_own_back(short_segments):
    train(40, "run_dir=straight")
    train(20)
    train(40, "optimizer.lr=0.5")
    stored = [*Path("run/_tpuloop/history").iterdir(), *Path("run").glob("*/*/metrics.jsonl")]
    assert sum(path.stat().st_size for path in stored) < 1.5 * os.path.getsize("run/metrics.jsonl")
    assert json.loads((checkpoints()[-1] / "manifest.json").read_text())["format"] == 2

    before = rows()
    train(44, "run_dir=branch", f"resume_from={checkpoints()[-1]}")
    assert main(["rewind", "run", "16"]) == 0 and rows() == before[:16]
    Path("run/metrics.jsonl").unlink()
    train(40)
    assert rows() == rows("straight")
    shutil.rmtree("run")
    Path("branch/metrics.jsonl").write_text("spoilt\n")
    train(45, "run_dir=branch")
    assert rows("branch")[:40] == before


def test_training_goes_on_without_its_early_rows_and_says_so(short_segments, capsys):
    train(24, "run_dir=straight")
    train(20)
    shutil.rmtree("run/_tpuloop/history")
    train(22)  # metrics.jsonl still has them
    assert "warning" not in capsys.readouterr().err
    shutil.copytree(checkpoints()[-1], "copy")
    train(24, "run_dir=other", "resume_from=copy")
    assert "early rows of metrics.jsonl are left out" in capsys.readouterr().err
    assert_same(tpuloop.load("other"), tpuloop.load("straight"))
    assert main(["inspect", "run"]) == 0 and "warning" not in capsys.readouterr().err
    assert main(["inspect", "copy"]) == 0 and "early rows" in capsys.readouterr().out
    Path("run/metrics.jsonl").unlink()
    train(24)
    assert rows() == rows("straight")


@pytest.mark.parametrize(
    ("keep_last", "kept"), [(None, range(1, 121)), (3, [*range(2, 118, 2), 118, 119, 120])]
)
def test_a_save_lists_as_much_with_many_checkpoints_as_with_fewer(keep_last, kept, monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(
        os, "scandir", lambda path: listed.extend(os.listdir(path)) or scandir(path)
    )
    counts = {}

    class Job(tpuloop.Engine):
        def after_step(self):
            jobs.finish_saving()
            counts[self.state.step] = len(listed)

    checkpoint = {"every_steps": 1, "keep_last": keep_last, "keep_every_steps": 2}
    Job(job(engine=None, train__steps=120, checkpoint=checkpoint)).fit()
    assert counts[120] - counts[110] == counts[90] - counts[80]
    assert saved_steps() == list(kept)
    assert len(json.loads(Path("run/_tpuloop/committed.json").read_text())) == len(kept)


@settings(deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 7), max_size=4), st.integers(4, 64))
def test_parts_are_small_and_make_up_their_tensor(shape, size):
    whole = torch.randn(shape)
    stored = {"x": StoredTensor(dtype="float32", shape=shape, host=False, slices=[])}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bucket, "SLICE_BYTES", size)
        found = bucket.in_parts({"x": [HostSlice.whole(whole)]}, stored)
    again = torch.zeros(shape)
    for start, data in (piece for part in found for piece in part["x"]):
        assert data.is_contiguous() and data.nbytes <= size
        again[tuple(slice(a, a + n) for a, n in zip(start, data.shape, strict=True))] += data
    assert torch.equal(again, whole)


def test_on_a_signal_the_run_says_how_long_its_save_should_take():
    name = job(checkpoint__every_steps=4)
    first = cli("train", name, env={"FAULT": "term step 2"})
    assert first.code == 143 and "should take about 1 s, at a guess" in first.out
    assert "s, by the last save" in cli("train", name, env={"FAULT": "term step 3"}).out


def test_a_signal_while_a_save_waits_is_answered_at_once_and_costs_no_third_save(
    monkeypatch, capsys
):
    check, said, due = Lease.check_is_there, [], []

    class Watched(jobs.Job):
        def after_step(self):
            due.append(self.state.step)

    def wait(writer, unless=lambda: False):
        if due[-1:] == [4] and writer.is_busy() and not said:
            os.kill(os.getpid(), signal.SIGTERM)
            said.append("")
        plain_wait(writer, unless)

    def slowly(lease):
        """Holds the first save until the run has answered the signal."""
        deadline = time.monotonic() + 10
        while threading.current_thread().name == "tpuloop-writer" and time.monotonic() < deadline:
            if said:
                said.append(capsys.readouterr().out)
            if "should take" in "".join(said):
                break
            time.sleep(0.05)
        check(lease)

    plain_wait = Writer.wait
    monkeypatch.setattr(Writer, "wait", wait)
    monkeypatch.setattr(Lease, "check_is_there", slowly)
    with pytest.raises(SystemExit):
        Watched(job(checkpoint__every_steps=2)).fit()
    assert "The save in flight and one more should take about" in "".join(said)
    assert saved_steps("run") == [2, 4] and due == [1, 2, 3, 4]


def test_a_launch_decodes_only_the_end_of_the_speeds_and_passes_over_damage(monkeypatch):
    lines = [metrics.encode_row(step, {"speed/samples_per_s": 1.5}) for step in range(1, 1001)]
    lines[3], lines[994] = b"\0\0\n", b"[1]\n"
    Path("speed.jsonl").write_bytes(b"".join(lines) + b'{"step": 10')
    decoded, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda line: decoded.append(line) or loads(line))
    kept = metrics.read_speed(open_storage("."), last_step=990)
    assert kept == b"".join(lines[:990]) and len(decoded) == 11
    assert [row["step"] for row in metrics.whole_rows(kept)] == [1, 2, 3, *range(5, 991)]


def test_mounts_that_are_not_disks_are_named():
    table = Path("mounts")
    table.write_text(
        "/dev/root / ext4 rw 0 0\nb /mnt/my\\040b fuse.gcsfuse rw 0 0\n"
        "drive /content/drive fuse.drive rw 0 0\ntmpfs /content/drive/tmp tmpfs rw 0 0\n"
    )
    assert "gs://bucket/run" in mount_warning(Path("/mnt/my b/run"), table)
    assert "uploads in the background" in mount_warning(Path("/content/drive/MyDrive/run"), table)
    assert (
        mount_warning(Path("/content/drive/tmp/run"), table)
        is mount_warning(Path("/mnt/my"), table)
        is None
    )


class Odd(jobs.Net):
    def __init__(self):
        super().__init__(width=6000)
        self.register_buffer("codes", torch.arange(3, dtype=torch.int16))
        self.register_buffer("scales", torch.ones(3).to(torch.float8_e4m3fn))


def test_replicas_share_the_writing_on_a_disk_and_take_buffers_of_any_type():
    on_ranks(2, "train", job(model={"_target_": "test_scale.Odd"}, train__steps=2)).ok()
    sizes = [path.stat().st_size for path in checkpoints()[-1].glob("rank-*")]
    assert len(sizes) == 2 and min(sizes) > 0.35 * sum(sizes)
    assert tpuloop.load("run")["model"]["codes"].tolist() == [0, 1, 2]
