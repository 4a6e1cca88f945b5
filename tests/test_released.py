"""Runs that 0.1.0 stopped half way go on as 0.1.0 would have gone on with them.

Every later release must pass with these very files. See fixtures/released-0.1.0/write.py.
"""

import functools
import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT, TESTS, Child, assert_same, files, free_port, rows

import tpuloop
from tpuloop.cli import main

RELEASE = "69fef32b7bb03e0d71f74b2f59082b872ab3178a"
RELEASE_0_2 = "930c5427440818839ee09241937973c629be997c"
FIXTURES = TESTS / "fixtures/released-0.1.0"
STOPPED_AT = 3
FROM_XLA = ["xla", "xla-compiled", "xla-compiled-accumulated"]
NAMES = [
    "plain",
    "accumulated",
    "weighted",
    "frozen",
    "two-optimizers",
    "ranks",
    "stream-stateless",
    "stream-stateful",
    "stream-per-rank",
    "own-loop",
    *FROM_XLA,
]
ROUNDING = {"rtol": 1e-4, "atol": 1e-5}  # other CPUs round otherwise


def expected(name, device):
    return json.loads((FIXTURES / name / f"expected-{device}.json").read_text())


def copy(name, parent):
    return shutil.copytree(FIXTURES / name, Path(parent, name).absolute())


def use(package):
    if package:
        for module in [name for name in sys.modules if name.partition(".")[0] == "tpuloop"]:
            del sys.modules[module]
        sys.path.insert(0, str(package))


def launch(folders, device, package=None):
    """In a child: train each folder to its end, with the tpuloop in `package` if one is given."""
    if device == "cpu":
        sys.modules["torch_xla"] = None
    use(package)
    sys.path.insert(0, str(FIXTURES))
    job = importlib.import_module("job")
    assert Path(job.tpuloop.__file__).parent.samefile((package or ROOT) / "tpuloop")
    for folder in folders:
        os.chdir(folder)
        job.launch(device)


def resume_on_the_cpu(name, parent, package=None):
    folder, ranks = copy(name, parent), len(expected(name, "cpu")["draws"])
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    envs = [{**shared, "RANK": n, "LOCAL_RANK": n} for n in range(ranks)] if ranks > 1 else [{}]
    children = [Child(functools.partial(launch, [folder], "cpu", package), env) for env in envs]
    for child in children:
        child.wait().ok()
    return folder


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Gives a folder as this code finishes it on the CPU. Two tests look at each."""
    return functools.cache(lambda name: resume_on_the_cpu(name, tmp_path_factory.mktemp("resumed")))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpacked(RELEASE, tmp_path_factory.mktemp("release"))


def unpacked(commit, folder):
    """A folder that holds a released package."""
    git = ["git", "-C", ROOT]
    if not shutil.which("git") or subprocess.run([*git, "cat-file", "-e", commit]).returncode:
        pytest.skip(f"the commit {commit} is not in this copy of the source")
    archive = subprocess.check_output([*git, "archive", commit, "tpuloop"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def logged(folder):
    """A loop of the user's own has no metrics.jsonl."""
    return rows(folder / "run") if (folder / "config.yaml").exists() else []


def only(released, values):
    """Later releases may add keys."""
    return {key: values.get(key) for key in released}


def assert_as_expected(folder, device):
    wanted = expected(folder.name, device)
    for rank, draws in enumerate(wanted["draws"]):
        drawn = json.loads((folder / f"draws-{rank}.json").read_text())
        assert only(draws, drawn) == draws, f"{folder.name}: rank {rank} drew other numbers"

    for row, released in zip(logged(folder), wanted["rows"], strict=True):
        exact = {key: value for key, value in released.items() if key.startswith("train/draw_")}
        assert only(exact, row) == exact, f"{folder.name}: step {row['step']} drew other numbers"
        close = pytest.approx(released, rel=ROUNDING["rtol"], abs=ROUNDING["atol"])
        assert only(released, row) == close, folder.name

    saved = tpuloop.load(folder / "run")
    for name, weights in wanted["weights"].items():
        tensors = {key: torch.tensor(values) for key, values in weights.items()}
        assert_same(saved[name], tensors, f"{folder.name}/{name}", **ROUNDING)


@pytest.mark.core
@pytest.mark.parametrize("name", NAMES)
def test_a_released_run_opens_whole_and_is_left_as_it_was(name, capsys):
    run = copy(name, ".") / "run"
    before = files(run)
    assert main(["inspect", str(run), "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["checkpoints"]
    assert [(row["step"], row["status"]) for row in listed] == [(STOPPED_AT, "ok")]

    saved = dict(tpuloop.load(run))  # this reads and verifies every part
    assert saved["step"] == STOPPED_AT and saved["optimizer"]["state"]
    for part, weights in expected(name, "cpu")["weights"].items():
        assert list(saved[part]) == list(weights)
    assert files(run) == before


@pytest.mark.core
@pytest.mark.parametrize("name", NAMES)
def test_a_released_run_resumes_to_its_expected_steps_without_torch_xla(name, resumed):
    assert_as_expected(resumed(name), "cpu")


@pytest.mark.xla
def test_runs_from_xla_resume_to_their_expected_steps_on_xla():
    folders = [copy(name, ".") for name in FROM_XLA]
    result = Child(functools.partial(launch, folders, "xla")).wait().ok()
    assert "traced every time" not in result.out + result.err  # or no replayed seed is tested
    for folder in folders:
        assert_as_expected(folder, "xla")


@pytest.mark.core
@pytest.mark.parametrize("name", NAMES)
def test_a_released_run_resumes_on_the_cpu_to_the_same_bits_as_the_release(name, resumed, release):
    theirs, ours = resume_on_the_cpu(name, ".", release), resumed(name)
    for row, released in zip(logged(ours), logged(theirs), strict=True):
        assert only(released, row) == released

    saved, released = tpuloop.load(ours / "run"), tpuloop.load(theirs / "run")
    for part in ("step", "model", "critic", "tally"):
        if part in released:
            assert_same(saved[part], released[part], part)
    for part in ("optimizer", "critic_optimizer"):
        if part in released:
            assert_same(saved[part]["state"], released[part]["state"], part)
            groups = zip(saved[part]["param_groups"], released[part]["param_groups"], strict=True)
            for group, released_group in groups:
                assert only(released_group, group) == released_group


def test_runs_of_0_2_go_on_to_its_bits_on_three_ranks(tmp_path_factory):
    """With three, a sum depends on how the gradients are grouped."""
    old = unpacked(RELEASE_0_2, tmp_path_factory.mktemp("release"))

    def run(folder, package, *stops):
        def work():
            use(package)
            jobs = importlib.import_module("upgraded")
            assert Path(jobs.tpuloop.__file__).parent.samefile((package or ROOT) / "tpuloop")
            for stop in stops:
                jobs.launch(stop)

        shared = {"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1"}
        shared["MASTER_PORT"] = free_port()
        ranks = [Child(work, {**shared, "RANK": n, "LOCAL_RANK": n}, folder) for n in range(3)]
        return "".join(rank.wait().ok().err for rank in ranks)

    Path("theirs").mkdir()
    run("theirs", old, 3)
    shutil.copytree("theirs", "ours")
    run("theirs", old, None)
    assert run("ours", None, 4, None).count("holds secrets") == 3
    for name in ("edits", "passes", "sharded"):
        ours, theirs = (tpuloop.load(f"{each}/{name}") for each in ("ours", "theirs"))
        assert ours["step"] == 6
        assert_same(ours["model"], theirs["model"], name)
