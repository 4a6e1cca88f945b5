"""`tpuloop.main`, and how a command ends: what it prints for an error, and its exit status."""

import argparse
import functools
import os
import signal
import sys
import time
from typing import TYPE_CHECKING

from tpuloop.config.loader import ConfigSource
from tpuloop.errors import RUN_AGAIN, Error, describe
from tpuloop.process import guarded_output, write_line

if TYPE_CHECKING:
    from tpuloop.engine import Engine
    from tpuloop.state import State


@guarded_output()
def main(engine_class: "type[Engine]", config: ConfigSource) -> "State":
    """A script's last line: train as `tpuloop train` does, with the command line's overrides.

    It returns the state if the run has finished. Otherwise it exits, with that command's status.
    """
    parser = argparse.ArgumentParser(description="Train, or go on from the last checkpoint.")
    parser.add_argument("overrides", nargs="*", metavar="dotted.key=value")
    overrides = parser.parse_args().overrides
    try:
        engine = engine_class(config, *overrides)
        status = fit(engine, wants_state=True)
    except (Error, KeyboardInterrupt) as error:
        sys.exit(report(error))
    if not engine.state.finished:
        sys.exit(status)
    return engine.state


def fit(engine: "Engine", wants_state: bool) -> int:
    """Returns the exit status. Only a finished run's state is loaded from other processes."""
    from tpuloop.engine import Engine, train_here
    from tpuloop.training.ranks import needs_processes, run_on_ranks

    launch = engine._tpuloop
    if type(engine).fit is not Engine.fit:
        engine.fit()
    else:
        launch.ending = run_on_ranks(engine.config, functools.partial(train_here, engine))
        if wants_state and launch.ending == "finished" and needs_processes(engine.config):
            launch.load()
    return RUN_AGAIN if launch.ending == "out of time" else 0


def report(error: Error | KeyboardInterrupt) -> int:
    """Neither needs a traceback. Returns the exit status."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(5)  # rank 0 has the same to say, and then torchrun ends this one
    status, text = describe(error)
    with guarded_output():
        write_line(f"error: {text}", sys.stderr)
    return status
