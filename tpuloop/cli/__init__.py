"""The `tpuloop` command. Each subcommand is a module with a `run`, imported only when chosen."""

import argparse
import importlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tpuloop
from tpuloop.distributed import output
from tpuloop.errors import Error
from tpuloop.process import write_line

_COMMANDS = {
    "train": "Train what a config describes, or go on from its last checkpoint.",
    "eval": "Score a checkpoint on the config's eval sets. Nothing in the run changes.",
    "init": "Write a starter config.yaml and its Python file, which train as they are.",
    "verify": "Check that your own job resumes bit for bit: run it straight, then with a kill, "
    "and compare.",
    "inspect": "List a run's checkpoints, and verify every byte of them. "
    "Exits 1 if any is damaged.",
    "rewind": "Go back to an earlier checkpoint. Later ones are set aside, not deleted.",
    "export": "Write a checkpoint's weights as OUT/model.safetensors, with the files that "
    "open them.",
    "plot": "Draw the curves of one or more runs, with their restarts marked.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _options(arguments)
    try:
        command = importlib.import_module(f"tpuloop.cli.{options.pop('command')}")
        return command.run(**options)
    except Error as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)  # rank 0 has the same to say, and then torchrun ends this one
        with output.guarded():
            write_line(f"error: {error}", sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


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
    verify.add_argument("--steps", type=int, default=8, help="how many steps to compare")
    verify.add_argument(
        "--skip-cpu", action="store_true", help="do not compare the first step with the CPU's"
    )

    init.add_argument("folder", metavar="DIR", type=Path, help="it is made if it is not there")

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
