"""`tpuloop eval`: score a checkpoint on the config's eval sets. The run does not change."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tpuloop.engine import Engine
from tpuloop.report.console import in_words
from tpuloop.report.metrics import encode_row
from tpuloop.training import launch


def run(config: str, overrides: list[str], step: int | str, as_json: bool) -> int:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        with _output_to_stderr() if as_json else contextlib.nullcontext():
            engine = Engine(config, *overrides)
            work = functools.partial(_score, engine, step, as_json, result)
            if launch.needs_processes(engine.config):
                launch.run_in_processes(engine.config, work)
            else:
                work()
        if result.exists():  # on rank 0's host
            print(result.read_text(encoding="utf-8"), end="")
    return 0


def _score(engine: Engine, step: int | str, as_json: bool, result: Path) -> None:
    values = Engine.evaluate(engine, step)  # a subclass may have an `evaluate` of its own
    if engine.rank == 0:
        words = f"eval at step {engine.state.step}: {in_words(values)}\n"
        result.write_bytes(encode_row(engine.state.step, values) if as_json else words.encode())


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
