"""The `tpuloop` command, with `train`, `eval` and `init`. Nothing imports torch until it must."""

import argparse
import contextlib
import importlib.util
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tpuloop
from tpuloop import script
from tpuloop.config.loader import load_config
from tpuloop.errors import ConfigError, Error
from tpuloop.process import NO_CONTEXT, guarded_output, in_words, quick_imports

_COMMANDS = {
    "train": "Train what a config describes, or go on from its last checkpoint.",
    "eval": "Score a checkpoint on the config's eval sets. Nothing in the run changes.",
    "init": "Write a starter config.yaml, and what it needs to train as it is.",
    "verify": "Rehearse your own job: a few steps through a kill and a resume, an eval, an export, "
    "and a write to run_dir.",
    "inspect": "List a run's checkpoints, and verify every byte of them. "
    "Exits 1 if any is damaged.",
    "rewind": "Go back to an earlier checkpoint. Later ones are set aside, not deleted.",
    "export": "Write a checkpoint's weights as OUT/model.safetensors, with the files that "
    "open them.",
    "plot": "Draw the curves of one or more runs, with their restarts marked.",
}
_STARTER = Path(__file__).with_name("starter")
_MODULES = {"rewind": "inspect", "plot": "inspect"}  # the others have their own, or are here


def main(arguments: Sequence[str] | None = None) -> int:
    options = _options(arguments)
    try:
        name = options.pop("command")
        command: Any = {"train": train, "eval": evaluate, "init": init}.get(name)
        if command is None:
            command = getattr(
                importlib.import_module(f"tpuloop.cli.{_MODULES.get(name, name)}"), name
            )
        status = command(**options)
        print(end="", flush=True)  # so that a closed pipe shows here, and not at the exit
        return status
    except (Error, KeyboardInterrupt) as error:
        return script.report(error)
    except BrokenPipeError:
        if name in ("train", "eval"):  # which run the job, so the pipe may be one of its own
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # as after `| head`: drop what is unwritten
        return 128 + signal.SIGPIPE


def _options(arguments: Sequence[str] | None) -> dict[str, Any]:
    """argparse leaves over any override that comes after a flag."""
    known, rest = _parser().parse_known_args(arguments)
    if "overrides" not in known or any(each.startswith("-") for each in rest):
        return vars(_parser().parse_args(arguments))
    return vars(known) | {"overrides": known.overrides + rest}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tpuloop", description=tpuloop.__doc__.splitlines()[0])
    parser.add_argument("--version", action="version", version=f"tpuloop {tpuloop.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    train, evaluate, init, verify, inspect, rewind, export, plot = (
        commands.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()
    )

    for command in (train, evaluate, verify):
        command.add_argument("config", help="a YAML file")
        command.add_argument("overrides", nargs="*", default=[], metavar="dotted.key=value")
    evaluate.add_argument(
        "--step",
        type=lambda text: text if text == "init" else _step(text),
        default="latest",
        help="latest, best, a number, or init for the weights before any training",
    )
    evaluate.add_argument(
        "--json", dest="as_json", action="store_true", help="print a row as in metrics.jsonl"
    )
    verify.add_argument(
        "--steps", type=int, default=8, help="how many steps to compare. 0 trains nothing"
    )
    verify.add_argument(
        "--chips", type=_count, metavar="N", help="also print the memory on each of N chips"
    )
    verify.add_argument(
        "--skip-cpu", action="store_true", help="do not compare the first step with the CPU's"
    )

    init.add_argument("folder", metavar="DIR", type=Path, help="it is made if it is not there")
    init.add_argument("--chat", action="store_true", help="fine-tune a model on a file of chats")

    inspect.add_argument("location", metavar="RUN", help="a run folder, or one checkpoint")
    inspect.add_argument(
        "--json", dest="as_json", action="store_true", help="print JSON in place of a table"
    )

    rewind.add_argument("location", metavar="RUN", help="a run folder")
    rewind.add_argument("step", metavar="STEP", type=int, help="the step of the checkpoint")

    export.add_argument("location", metavar="RUN", help="a run folder, or one checkpoint")
    export.add_argument("destination", metavar="OUT", help="the folder to write")
    export.add_argument("--step", type=_step, default="latest", help="latest, best or a number")
    export.add_argument("--weights", default="model", metavar="NAME", help="a tracked name, as ema")
    export.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="cast the weights")
    export.add_argument("--merge", action="store_true", help="fold adapters into their base")
    export.add_argument("--force", action="store_true", help="replace files that are in OUT")

    plot.add_argument("locations", metavar="RUN", nargs="+", help="a run folder")
    plot.add_argument("-o", "--output", default="curves.png", help="a .png, .svg or .pdf file")
    return parser


def _step(text: str) -> int | str:
    if text not in ("latest", "best") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"should be latest, best or a number, not {text!r}")
    return int(text) if text.isdecimal() else text


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1 on, not {text!r}")
    return int(text)


@guarded_output()
def train(config: str, overrides: list[str]) -> int:
    load_config(config, *overrides)  # a typo need not wait for torch to import
    with quick_imports():
        from tpuloop.engine import Engine

    return script.fit(Engine(config, *overrides), wants_state=False)


def evaluate(config: str, overrides: list[str], step: int | str, as_json: bool) -> int:
    from tpuloop.engine import Engine
    from tpuloop.report.metrics import encode_row
    from tpuloop.training.ranks import run_on_ranks

    def score() -> None:
        values = Engine.evaluate(engine, step)  # a subclass may have an `evaluate` of its own
        if engine.rank == 0:
            words = f"eval at step {engine.state.step}: {in_words(values)}\n"
            result.write_bytes(encode_row(engine.state.step, values) if as_json else words.encode())

    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        with _output_to_stderr() if as_json else NO_CONTEXT:
            engine = Engine(config, *overrides)
            run_on_ranks(engine.config, score)
        if result.exists():  # on rank 0's host
            print(result.read_text(encoding="utf-8"), end="")
    return 0


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """That of hooks, libraries and other processes too."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def init(folder: Path, chat: bool) -> int:
    folder, source = folder.expanduser(), _STARTER / "chat" if chat else _STARTER
    names = ["config.yaml", "chats.jsonl" if chat else "my_job.py"]
    if taken := [name for name in names if (folder / name).exists()]:
        raise ConfigError(f"{folder} already has {' and '.join(taken)}. Nothing was written.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            (folder / name).write_bytes((source / name).read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot write in {folder}: {error.strerror}") from None
    print(f"Wrote {' and '.join(names)}. To train:")
    if chat and not all(map(importlib.util.find_spec, ["transformers", "peft"])):
        print("  pip install transformers peft")
    print(f"  cd {shlex.quote(str(folder))} && python -m tpuloop.train config.yaml")
    return 0
