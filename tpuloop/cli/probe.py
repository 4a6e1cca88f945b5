"""One launch of `tpuloop verify`: train, and after each step write down what it did."""

import functools
import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tpuloop.backends import Backend
from tpuloop.checkpoint import snapshot
from tpuloop.checkpoint.manifest import checksum
from tpuloop.checkpoint.slices import raw
from tpuloop.cli import first_step
from tpuloop.data.feed import Feed, Step
from tpuloop.data.seeding import Purpose, have_drawn, next_draws
from tpuloop.engine import Engine
from tpuloop.errors import Error
from tpuloop.process import die_with_parent
from tpuloop.state import State
from tpuloop.training import entries, launch
from tpuloop.training.checkpointer import Checkpointer
from tpuloop.training.step import Stepper


def follow(
    engine: Engine, notes: Path, count: int = 0, last: int = 0, save: int = 0, measure: int = 0
) -> None:
    """Take `count` steps, or go up to step `last`. After a `save`, die at the next step."""
    if measure:
        return _measure(engine, notes)
    for taken, state in enumerate(engine.steps(), 1):
        backend, feed, stepper = (_part(engine, kind) for kind in (Backend, Feed, Stepper))
        _part(engine, Checkpointer).wait()
        row = {
            "step": state.step,
            "rank": engine.rank,
            "setup": _setup(engine, backend),
            "facts": dict(_facts(state, backend, feed.latest, stepper.read())),
        }
        (notes / f"{state.step}-{engine.rank}.json").write_text(json.dumps(row))
        if state.step == save:
            engine.request_save()
        elif save and state.step > save:
            (notes / "killed").touch()
            backend.group.all_gather(None)  # every rank has written its row
            os.kill(os.getpid(), signal.SIGKILL)
        elif taken == count or state.step == last:
            engine.request_stop()


def _measure(engine: Engine, notes: Path) -> None:
    first_step.measure(engine)
    look, draws = engine.before_optimizer_step, []

    def count_then_look(optimizer: Optimizer) -> None:
        if engine.device.type == "cpu":  # where the device's generator is the host's
            last = engine.state.step, engine.config.train.accumulate - 1, engine.rank
            draws.append(
                have_drawn(next_draws(), engine.config.seed, Purpose.MICRO_BATCH, *last)[0]
            )
        look(optimizer)

    vars(engine)["before_optimizer_step"] = count_then_look
    for state in engine.steps():
        rounds = engine.config.train.precision != "fp32"
        row = {
            "step": state.step,
            "rank": engine.rank,
            "values": _part(engine, Stepper).read(),
            "draws": any(draws),
            "rounds": rounds or _part(engine, Backend).device.fp32_is_bf16(),
        }
        (notes / f"{state.step}-{engine.rank}.json").write_text(json.dumps(row))
        return


def _setup(engine: Engine, backend: Backend) -> dict[str, Any]:
    train = engine.config.train
    precision: str = train.precision
    if precision == "fp32" and backend.device.fp32_is_bf16():
        precision += " with bf16 products"
    return {
        "device": backend.device.type,
        "replicas": backend.layout.replicas,
        "versions": entries.versions(engine.state),
        "layout": f"{backend.description}; {precision}; compile {'on' if train.compile else 'off'}",
    }


def _part(engine: Engine, kind: type) -> Any:
    """The engine has no public name for the loop's parts, so find one by its type."""
    return next(value for value in vars(engine).values() if isinstance(value, kind))


def _facts(
    state: State, backend: Backend, step: Step, values: dict[str, float]
) -> Iterator[tuple[str, Any]]:
    """In the order in which a step makes them, so that the first to differ is nearest the cause."""
    tensors = [tensor for batch in step.micro_batches for tensor in batch.tensors]
    yield "the batch", _digest(backend.device.read(tensors))
    yield "the learning rate", repr(values.pop("train/lr"))
    yield "the loss", repr(values.pop("train/loss", None))
    rates = [group.get("lr") for group in state.optimizer.param_groups]
    yield "the learning rate that follows", repr(rates)
    items = entries.items(state, backend.device.type, with_frozen=False)
    # A stream may describe one place in several ways, as Hugging Face's do. Its batches tell.
    items = {
        name: item for name, item in items.items() if state.entries()[name] is not state.cursor
    }
    taken = snapshot.take(items, backend.layout, backend.group.rank)
    for key, slices in taken.slices.items():
        yield f"the tensor {key}", _digest([part.data for part in slices])
    for name, entry in taken.entries.items():
        yield f"the state of {name}", checksum(json.dumps(entry.trees).encode())
    yield from ((f"the logged {name}", repr(value)) for name, value in values.items())


def _digest(tensors: list[Tensor]) -> list[str]:
    return [checksum(raw(tensor.contiguous())) for tensor in tensors]


def main() -> None:
    parent, config, overrides, notes, plan = json.loads(sys.argv[1])
    die_with_parent(parent)
    try:
        engine = Engine(config, *overrides)
        work = functools.partial(follow, engine, Path(notes), **plan)
        if launch.needs_processes(engine.config):
            launch.run_in_processes(engine.config, work)
        else:
            work()
    except Error as error:
        print(error, file=sys.stderr)
        sys.exit(error.status)
