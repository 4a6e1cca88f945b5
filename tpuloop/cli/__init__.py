"""The `tpuloop` command. Each subcommand is a module, which imports torch only when it runs."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Sequence

import tpuloop
from tpuloop.cli import export, init, inspect, plot, rewind, train, verify
from tpuloop.errors import Error

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (train, init, verify, inspect, rewind, export, plot)
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tpuloop", description=tpuloop.__doc__.splitlines()[0])
    parser.add_argument("--version", action="version", version=f"tpuloop {tpuloop.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(arguments)
    try:
        return int(_COMMANDS[options.command].run(options))
    except Error as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)  # rank 0 has the same to say, and then torchrun ends this one
        print(f"error: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
