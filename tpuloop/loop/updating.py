"""Choose how an engine's `update` runs: as it is, through torch.compile, or replayed on XLA."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from tpuloop.data.batches import Packed
from tpuloop.loop.gradients import MicroBatches
from tpuloop.loop.run import Run

if TYPE_CHECKING:
    from tpuloop.engine import Engine


class Update(Protocol):
    leaves_work: bool  # for the cut that ends the step

    def __call__(self, batches: list[Packed]) -> None: ...


class PlainUpdate:
    leaves_work = True

    def __init__(self, engine: Engine, run: Run) -> None:
        self._engine, self._run = engine, run

    def __call__(self, batches: list[Packed]) -> None:
        run = self._run
        taken = MicroBatches([each.unpack() for each in batches], run.backend, run.seed_micro_batch)
        with run.gradients.autocast():
            self._engine.update(taken)
        run.gradients.end_step()


def choose(engine: Engine, run: Run) -> Update:
    if not run.config.train.compile:
        return PlainUpdate(engine, run)
    if not run.backend.compiles:
        # In place, so it stays the user's module. Static shapes keep kernels equal after a resume.
        run.state.model.compile(dynamic=False)
        run.console.say("torch.compile will compile the model in the first steps.")
        return PlainUpdate(engine, run)

    from tpuloop.loop import replaying

    def refuse(why: str) -> None:
        run.console.warn(f"train.compile: the step will be traced every time, because {why}")

    if why := replaying.obstacle(engine, run):
        refuse(why)
        return PlainUpdate(engine, run)
    return replaying.ReplayedUpdate(engine, run, refuse)
