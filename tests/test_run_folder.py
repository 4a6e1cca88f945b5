"""Retention, locks, full disks, and the commands that work on a run folder."""

import json
import os
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from harness import (
    TESTS,
    assert_same,
    assert_same_run,
    checkpoints,
    cli,
    files,
    fit,
    isolated,
    job,
    losses,
    rows,
    saved_steps,
    start,
)

import tpuloop
from tpuloop.checkpoint.retention import Retention
from tpuloop.checkpoint.run_folder import Name
from tpuloop.checkpoint.storage import Disk
from tpuloop.cli import main

pytestmark = pytest.mark.core


def test_retention_goes_by_step_number():
    assert Retention(2, 40).keep([100, 9, 80, 10, 40, 99], best=9) == {9, 40, 80, 99, 100}
    names = ["step-100000000-0001", "step-99999999-0010", "step-99999999-0009.1"]
    assert sorted(names, key=Name.parse) == names[::-1]


def test_pruning_takes_only_what_tpuloop_wrote():
    fit("train.steps=2", engine="test_damage.WithTokenizer")
    (first,) = checkpoints()
    shutil.copytree(first, "run/checkpoints/step-00000002-keep")
    (first / "notes.txt").write_text("mine")
    dead = Path("run/checkpoints/step-00000003-0001")
    dead.mkdir()
    (dead / "rank-00000.safetensors").write_text("half")

    fit(checkpoint={"every_steps": 1, "keep_last": 2, "keep_every_steps": 5})
    assert [path.name for path in first.iterdir()] == ["notes.txt"] and not dead.exists()
    assert saved_steps() == [2, 5, 10, 11, 12]
    assert tpuloop.load("run/checkpoints/step-00000002-keep")["step"] == 2


def test_a_second_launch_is_refused_and_a_killed_one_leaves_no_lock():
    first = start("train", job(data__workers=1), env={"FAULT": "pause step 3"})
    first.wait_for(Path("paused").exists)
    before = files("run")
    for second in (cli("train", "job.yaml"), cli("rewind", "run", 1)):
        assert second.code == 1 and "another launch is using" in second.err
    assert files("run") == before
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    assert fit().step == 12


def test_a_write_that_the_kernel_refuses_leaves_earlier_checkpoints_whole():
    fit("train.steps=4", model__width=2000)

    def fill_up():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.raises(tpuloop.CheckpointError, match="step 6 was not saved: cannot write"):
            fit(model__width=2000, checkpoint={"every_steps": 3, "keep_last": 1})

    isolated(fill_up)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000004-0001"]
    assert fit(model__width=2000).step == 12 and list(losses()) == list(range(1, 13))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_says_so():
    fit("train.steps=4")
    engine = tpuloop.Engine(job())
    with pytest.raises(tpuloop.CheckpointError, match=r"No space left on device. Free some space"):
        for state in engine.steps():
            if state.step == 5:
                Path("run/checkpoints/step-00000012-0002").mkdir()
                Path("run/checkpoints/step-00000012-0002/metrics.jsonl").symlink_to("/dev/full")
    assert saved_steps() == [4]


def test_files_and_folders_are_durable_before_the_manifest_appears(monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace

    def note_sync(descriptor):
        events.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def note_replace(source, target):
        events.append(Path(target).name)
        replace(source, target)

    monkeypatch.setattr(os, "fsync", note_sync)
    monkeypatch.setattr(os, "replace", note_replace)
    fit(engine="test_damage.WithTokenizer")
    (folder,) = checkpoints()
    commit = events.index("manifest.json")
    for path in [*folder.rglob("*"), folder, folder.parent, Path("run")]:
        assert path.stat().st_ino in events[:commit], path
    assert events[commit + 1] == folder.stat().st_ino


def test_rewind_goes_back_and_deletes_nothing(capsys):
    fit("run_dir=straight", checkpoint__every_steps=4)
    shutil.copytree("straight", "run")
    assert main(["rewind", "run", "5"]) == 2 and "It has: [4, 8, 12]" in capsys.readouterr().err
    assert main(["rewind", "run", "4"]) == 0
    assert tpuloop.load("run")["step"] == 4 and list(losses()) == [1, 2, 3, 4]
    assert tpuloop.load(checkpoints()[-1])["step"] == 12
    fit(checkpoint__keep_last=1)
    assert_same_run("straight", "run")
    assert len(checkpoints()) == 3 and saved_steps() == [12]


def test_resume_from_continues_or_branches_without_touching_its_source():
    fit("run_dir=source", checkpoint__every_steps=4)
    before = files("source")
    fit(f"resume_from={checkpoints('source')[0]}", "run_dir=from-4")
    assert_same_run("source", "from-4")
    fit("resume_from=source", "run_dir=branch", "train.steps=14", "optimizer.lr=0.5")
    assert rows("branch")[:13] == rows("source") and list(losses("branch"))[-1] == 14
    assert files("source") == before
    shutil.rmtree("source")  # it is used only while run_dir has no checkpoint
    assert fit("resume_from=source", "run_dir=branch", "train.steps=15").step == 15


def test_inspect_lists_each_checkpoint(capsys):
    fit(eval={"every_steps": 6, "best": "eval/loss"}, checkpoint__every_steps=9)
    capsys.readouterr()
    assert main(["inspect", "run", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["checkpoints"]
    assert [(row["step"], row["status"], row["layout"]) for row in listed] == [
        (step, "ok", "CPU") for step in (6, 9, 12)
    ]
    assert listed[0]["metrics"]["eval/loss"] == rows(having="eval/loss")[0]["eval/loss"]
    payload = [path for path in checkpoints()[0].iterdir() if path.name != "manifest.json"]
    assert listed[0]["bytes"] == sum(path.stat().st_size for path in payload)
    assert main(["inspect", "run"]) == 0 and "(best)" in capsys.readouterr().out
    assert main(["inspect", "nowhere"]) == 2


def test_load_names_what_it_cannot_find():
    with pytest.raises(tpuloop.CheckpointError, match="there is no checkpoint in"):
        tpuloop.load("run")
    fit()
    with pytest.raises(tpuloop.CheckpointError, match=r"no checkpoint at step 3. It has: \[12\]"):
        tpuloop.load("run", 3)
    with pytest.raises(tpuloop.CheckpointError, match=r"set eval\.best"):
        tpuloop.load("run", "best")


@pytest.mark.parametrize("version", [1, 2])
def test_the_committed_run_of_each_format_resumes_to_its_expected_steps(version):
    """Every release must pass this with these very files. See fixtures/format1/job.py.

    Format 2's run is of that job too. It has its tensors in parts, as in a bucket, and its rows of
    metrics only in segments.
    """
    shutil.copytree(TESTS / "fixtures/format1", ".", dirs_exist_ok=True)
    shutil.rmtree("run")
    shutil.copytree(TESTS / f"fixtures/format{version}/run", "run")
    assert json.loads((checkpoints()[-1] / "manifest.json").read_text())["format"] == version
    expected = json.loads(Path("expected.json").read_text())
    assert main(["inspect", "run"]) == 0
    assert tpuloop.load("run")["notes"]["seen"] == expected["seen"][:16]

    out = cli("train", "config.yaml").ok().out
    assert "Resumed at step 4" in out
    saved = tpuloop.load("run")
    assert saved["notes"]["seen"] == expected["seen"]
    assert [row["step"] for row in rows()] == [row["step"] for row in expected["rows"]]
    for row, wanted in zip(rows(), expected["rows"], strict=True):
        assert row == pytest.approx(wanted, rel=1e-4)  # other CPUs round otherwise
    assert_same(saved["model"]["head.weight"], torch.tensor(expected["weight"]), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "folder", [".", "/dev/shm"]
)  # of which the second may refuse direct writes
def test_a_file_of_several_blocks_is_written_whole(folder):
    chunks = [os.urandom(size) for size in (5, 9 * 2**20, 0, 7 * 2**20 - 5, 4097)]
    with tempfile.TemporaryDirectory(dir=folder) as place:
        for count in (4, 5):
            Disk(place).write("file", chunks[:count])
            assert Path(place, "file").read_bytes() == b"".join(chunks[:count])
