"""Check that your own job resumes bit for bit: run it straight, then with a kill, and compare."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from tpuloop.errors import ConfigError, Error, some

_QUIET = ["log.to=[]", "log.profile=null", "train.max_minutes=null"]
_QUIET += [f"checkpoint.{key}=null" for key in ("every_steps", "every_epochs", "every_minutes")]
Trail = dict[tuple[int, int], dict[str, Any]]  # by step and rank


class _Difference(NamedTuple):
    step: int
    what: str
    first: dict[str, Any]
    second: dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", default=[], metavar="dotted.key=value")
    parser.add_argument("--steps", type=int, default=8, help="how many steps to compare")


def run(options: argparse.Namespace) -> int:
    from tpuloop.config.loader import load_config

    load_config(options.config, *options.overrides)
    with tempfile.TemporaryDirectory(prefix="tpuloop-verify-") as scratch:

        def launch(name: str, saying: str, **plan: int) -> Trail:
            print(saying, flush=True)
            return _launch(options, Path(scratch, name), plan)

        straight = launch("straight", "Running straight...", count=max(options.steps, 1))
        steps = sorted({step for step, _ in straight})
        if len(steps) < 3:
            raise ConfigError(f"verify needs at least 3 steps, and this run has {len(steps)}")
        saved, count = steps[(len(steps) - 2) // 2], len(steps)
        killing = (
            f"Running again, with a save at step {saved} and SIGKILL after step {saved + 1}..."
        )
        killed = launch("killed", killing, save=saved, count=count)
        if difference := _compare(straight, killed):
            return _not_repeatable(difference)
        resumed = launch("killed", "Resuming in a fresh process...", last=steps[-1])
        if difference := _compare(straight, resumed):
            again = launch("again", "They differ. Running straight once more...", count=count)
            if unrepeatable := _compare(straight, again):
                return _not_repeatable(unrepeatable)
            return _resumes_wrongly(difference, saved)
    print(f"OK: steps {steps[0]} to {steps[-1]} are bit-identical through a kill and a resume.")
    if loose := _loose_attributes(straight[steps[-1], 0], resumed[steps[-1], 0]):
        print(f"Not restored, though with no effect on these steps: {some(loose)}")
    return 0


def _launch(options: argparse.Namespace, folder: Path, plan: dict[str, int]) -> Trail:
    with tempfile.TemporaryDirectory(dir=folder.parent) as notes:
        overrides = [*options.overrides, *_QUIET, f"run_dir={folder}"]
        order = json.dumps([os.getpid(), options.config, overrides, notes, plan])
        command = [sys.executable, "-m", "tpuloop.cli.probe", order]
        result = subprocess.run(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace"
        )
        if result.returncode and not Path(notes, "killed").exists():
            text = result.stderr.strip().removeprefix("error: ")
            raise ConfigError(text) if result.returncode == 2 else Error(f"the job failed:\n{text}")
        rows = [json.loads(path.read_text()) for path in Path(notes).glob("*.json")]
    return {(row["step"], row["rank"]): row for row in rows}


def _compare(first: Trail, second: Trail) -> _Difference | None:
    """The first difference, in the order in which a step makes things."""
    for key in sorted(second):
        if key not in first:
            return _Difference(key[0], "the length of the run", second[key], second[key])
        one, other = first[key]["facts"], second[key]["facts"]
        for what in dict.fromkeys([*one, *other]):
            if one.get(what) != other.get(what):
                return _Difference(key[0], what, first[key], second[key])
    return None


def _not_repeatable(difference: _Difference) -> int:
    print(f"FAILED: this job is not repeatable, even without a kill. {_where(difference)}")
    if difference.what == "the batch":
        cause = _private_generator(difference) or "the data uses the time, or unsorted file names"
    else:
        cause = (
            _untracked(difference)
            or "an unseeded generator, the time, the order of a set, or kernels that are not "
            "deterministic (on CUDA, call torch.use_deterministic_algorithms(True))"
        )
    print(f"Likely cause: {cause}.")
    return 1


def _resumes_wrongly(difference: _Difference, saved: int) -> int:
    print(
        f"FAILED: this job is repeatable, but resumes wrongly from step {saved}. "
        f"{_where(difference)}"
    )
    if difference.what == "the batch":
        cause = _private_generator(difference) or (
            "the dataset keeps state from sample to sample, or a stream's state_dict() is not exact"
        )
    elif difference.what.startswith("the learning rate"):
        cause = _untracked(difference) or "a scheduler that is not tracked, or loads only in part"
    else:
        cause = _untracked(difference) or (
            "something that changes is not in State (a global, say), or a tracked object's "
            "state_dict() leaves part of it out"
        )
    print(f"Likely cause: {cause}.")
    return 1


def _where(difference: _Difference) -> str:
    rank = f" on rank {difference.second['rank']}" if difference.second["rank"] else ""
    return f"The first difference is at step {difference.step}{rank}, in {difference.what}."


def _private_generator(difference: _Difference) -> str | None:
    if found := difference.second["generators"]:
        return (
            f"{some(found)} is a private generator. Draw from the global ones of torch, NumPy or "
            "random, which are seeded for each sample"
        )
    return None


def _untracked(difference: _Difference) -> str | None:
    if loose := _loose_attributes(difference.first, difference.second):
        return (
            f"the untracked {some(loose)}. Give it a state_dict(), and state.track() it in setup()"
        )
    return None


def _loose_attributes(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    one, other = first["attributes"], second["attributes"]
    return [name for name in one if one[name] != other.get(name)]
