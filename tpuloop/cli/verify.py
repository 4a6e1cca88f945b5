"""`tpuloop verify`: rehearse a job. A straight run must equal one that is killed and resumed."""

import json
import math
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tpuloop.config.loader import load_config
from tpuloop.errors import ConfigError, Error, some
from tpuloop.process import in_words

_QUIET = ["log.to=[]", "log.profile=null", "train.max_minutes=null"]
_QUIET += [f"checkpoint.{key}=null" for key in ("every_steps", "every_epochs", "every_minutes")]
_ON_HOST = "device=cpu", "train.precision=fp32", "train.compile=false", "data.workers=0"
_BUCKET_S = 20  # a person is waiting
_EXACT, _ROUNDED = 0.002, 0.05  # the relative differences that fp32 and bf16 products explain
Row = dict[str, Any]  # what probe.py recorded of one step on one rank
Trail = dict[tuple[int, int], Row]  # by step and rank


def verify(config: str, overrides: list[str], steps: int, skip_cpu: bool, chips: int | None) -> int:
    _check_run_dir(load_config(config, *overrides).run_dir)
    with tempfile.TemporaryDirectory(prefix="tpuloop-verify-") as scratch:

        def launch(name: str, saying: str, *more: str, **plan: int) -> Trail:
            print(saying, flush=True)
            return _launch(config, [*overrides, *more], Path(scratch, name), plan)

        if chips:
            saying = f"Memory on each of {chips} chips, plus activations:"
            (row,) = launch(
                "sizes", saying, *_ON_HOST, "parallel.processes=1", chips=chips
            ).values()
            print(*(f"  {how}: {size}" for how, size in row["sizes"].items()), sep="\n")
        if steps == 0:
            print("Nothing was trained, scored or exported, since --steps is 0.")
            return 0
        straight = launch("straight", "Running straight...", count=max(steps, 1), scores=1)
        _check_results(Path(scratch, "straight"), Path(scratch, "export"))
        status = _check_resume(launch, straight)
        setup = next(iter(straight.values()))["setup"]
        print(setup["memory"])
        if setup["device"] == "cpu":
            print(f"Checked on {setup['layout']}.")
            return status
        lines, is_wrong = ["not compared with the CPU, as asked"], False
        if not skip_cpu:
            lines, is_wrong = _check_against_cpu(launch, setup["replicas"])
    if is_wrong:
        print("FAILED: without dropout, the first step on this device is not the CPU's.")
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
    print("\nTo paste into a report:\n```")
    print(f"versions: Python {platform.python_version()}, {versions}")
    print(f"layout: {setup['layout']}")
    print(f"kill and resume: {'FAILED' if status else 'bit-identical'}")
    print(*(f"first step, {line}" for line in lines), "```", sep="\n")
    return max(status, int(is_wrong))


def _check_run_dir(location: str) -> None:
    """Use every right that a run needs, on a file that is no part of one."""
    from tpuloop.checkpoint.run_folder import RunFolder

    folder = RunFolder(location, _BUCKET_S)
    folder.check_is_ours()
    storage, name = folder.storage, f".tpuloop-verify-{uuid.uuid4().hex}"
    if storage.local:  # without making the folder
        path = Path(storage.root)
        storage = RunFolder(next(each for each in (path, *path.parents) if each.exists())).storage
    storage.create(name, b"first")
    try:
        storage.replace(name, b"second")
        storage.read(name, 64)
    finally:
        storage.remove(name)
    print(f"OK: {folder.url} can be listed, written, read and pruned.", flush=True)


def _check_results(run: Path, export: Path) -> None:
    """Show the straight run's closing eval, and export its checkpoint."""
    last = json.loads((run / "metrics.jsonl").read_bytes().splitlines()[-1])
    scores = {name: value for name, value in last.items() if name.startswith("eval/")}
    shown = in_words({name: math.nan if value is None else value for name, value in scores.items()})
    print(f"OK: the eval gives {shown}." if scores else "There is no data.eval, so no eval ran.")
    command = "import sys; from tpuloop.cli import main; sys.exit(main(sys.argv[1:]))"
    result = _python(command, "export", str(run), str(export))
    if result.returncode:
        raise Error(f"the export failed: {result.stderr.strip().removeprefix('error: ')}")
    print(f"{result.stderr}OK: the export writes {some(sorted(os.listdir(export)), 20)}.")
    shutil.rmtree(export)


def _python(*arguments: str) -> "subprocess.CompletedProcess[str]":
    command = [sys.executable, "-c", *arguments]
    return subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace"
    )


def _check_against_cpu(launch: Callable[..., Trail], replicas: int) -> tuple[list[str], bool]:
    """With as many replicas, since BatchNorm sees one replica's rows."""
    spread = f"parallel.processes={replicas}", "parallel.shard=false"
    try:
        on_device = launch("device", "Taking the first step without dropout...", measure=1)
        on_cpu = launch("cpu", "Taking it on the CPU...", *_ON_HOST, *spread, measure=1)
    except Error as error:
        why = str(error).strip().splitlines()[-1]
        return [f"not compared with the CPU, since that launch failed: {why}"], False
    return _compare_first_steps(on_device[min(on_device)], on_cpu[min(on_cpu)])


def _check_resume(launch: Callable[..., Trail], straight: Trail) -> int:
    """Prints the verdict, and returns the exit status."""
    taken = sorted({step for step, _ in straight})
    if len(taken) < 3:
        raise ConfigError(f"verify needs at least 3 steps, and this run has {len(taken)}")
    saved, count = taken[(len(taken) - 2) // 2], len(taken)
    saying = f"Running again, with a save at step {saved} and SIGKILL after step {saved + 1}..."
    killed = launch("killed", saying, save=saved, count=count)
    clocks = _unrepeatable_logs(straight, killed)
    if difference := _compare(straight, killed, clocks):
        return _explain(*difference, resumed_from=None)
    resumed = launch("killed", "Resuming in a fresh process...", last=taken[-1])
    if _compare(straight, resumed, clocks):
        again = launch("again", "They differ. Running straight once more...", count=count)
        clocks |= _unrepeatable_logs(straight, again)
        if difference := _compare(straight, again, clocks):
            return _explain(*difference, resumed_from=None)
        if difference := _compare(straight, resumed, clocks):
            return _explain(*difference, resumed_from=saved)
    print(f"OK: steps {taken[0]} to {taken[-1]} are bit-identical through a kill and a resume.")
    if clocks:
        print(f"Left out, since it differs even without a kill: {some(sorted(clocks))}")
    return 0


def _launch(config: str, overrides: list[str], folder: Path, plan: dict[str, int]) -> Trail:
    with tempfile.TemporaryDirectory(dir=folder.parent) as notes:
        overrides = [*overrides, *_QUIET, f"run_dir={folder}"]
        order = json.dumps([os.getpid(), config, overrides, notes, plan])
        result = _python("from tpuloop.cli.probe import main; main()", order)
        if result.returncode and not Path(notes, "killed").exists():
            text = result.stderr.strip().removeprefix("error: ")
            raise ConfigError(text) if result.returncode == 2 else Error(f"the job failed:\n{text}")
        rows = [json.loads(path.read_text()) for path in Path(notes).glob("*.json")]
    return {(row["step"], row["rank"]): row for row in rows}


def _unrepeatable_logs(first: Trail, second: Trail) -> set[str]:
    """The logged values in which two straight runs differ. Training does not depend on them."""
    return {
        what
        for key in first.keys() & second.keys()
        for what in first[key]["facts"] | second[key]["facts"]
        if what.startswith("the logged ")
        if first[key]["facts"].get(what) != second[key]["facts"].get(what)
    }


def _compare(first: Trail, second: Trail, ignored: set[str]) -> tuple[str, Row] | None:
    """The first thing to differ, in the order in which a step makes them, and its row."""
    for key in sorted(second):
        if key not in first:
            return "the length of the run", second[key]
        one, other = first[key]["facts"], second[key]["facts"]
        for what in dict.fromkeys([*one, *other]):
            if what not in ignored and one.get(what) != other.get(what):
                return what, second[key]
    return None


def _explain(what: str, second: Row, resumed_from: int | None) -> int:
    """Print where two runs first differ, and the likely cause. Returns the exit status."""
    verdict = "is not repeatable, even without a kill"
    if resumed_from is not None:
        verdict = f"is repeatable, but resumes wrongly from step {resumed_from}"
    where = f"step {second['step']}"
    if second["rank"]:
        where += f" on rank {second['rank']}"
    print(f"FAILED: this job {verdict}. The first difference is at {where}, in {what}.")

    if what == "the batch" and resumed_from is None:
        cause = "the data uses the time, unsorted file names, or randomness from the system"
    elif what == "the batch":
        cause = (
            "the dataset keeps state from sample to sample, or a stream's state_dict() is not exact"
        )
    elif resumed_from is None:
        cause = (
            "an unseeded generator, the time, the order of a set, or kernels that are not "
            "deterministic (on CUDA, train.deterministic=true names them)"
        )
    else:
        cause = (
            "something that changes is not saved (a global, an iterator or an ignored attribute, "
            "say), or an object's state_dict() leaves part of it out"
        )
    print(f"Likely cause: {cause}.")
    return 1


def _compare_first_steps(
    on_device: Mapping[str, Any], on_cpu: Mapping[str, Any]
) -> tuple[list[str], bool]:
    """From the two first steps' rows: lines for the report, and whether the device is wrong."""
    allowed = _ROUNDED if on_device["rounds"] else _EXACT
    lines, differs = [], False
    for key, expected in on_cpu["values"].items():
        name, value = key.removeprefix("train/"), on_device["values"].get(key, math.nan)
        if name == "loss" or name.startswith("gradient norm"):
            is_close = math.isclose(value, expected, rel_tol=allowed, abs_tol=1e-6)
            verdict = f"within {allowed:.1%}" if is_close else f"NOT within {allowed:.1%}"
            lines.append(f"{name}: {value:.6g}, and {expected:.6g} on the CPU ({verdict})")
            differs |= not is_close
    if differs and on_cpu["draws"]:
        return [*lines, "not judged: the step draws random numbers other than dropout's"], False
    return lines, differs
