"""One launch of `tpuloop verify`: train, and after each step write down what it did."""

import functools
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from tpuloop.backends.base import Backend, Layout, gradients, replace_tensors, split_dim
from tpuloop.checkpoint import snapshot
from tpuloop.checkpoint.manifest import checksum
from tpuloop.checkpoint.slices import Box, tensor_checksum
from tpuloop.data.feed import TrainBatch
from tpuloop.data.seeding import Purpose, have_drawn, next_draws
from tpuloop.engine import Engine
from tpuloop.errors import Error, describe
from tpuloop.process import die_with_parent
from tpuloop.state import State, parameters_of
from tpuloop.training import entries, memory
from tpuloop.training.ranks import check_batch_size, run_on_ranks

_NORM = "gradient norm"


def follow(
    engine: Engine, notes: Path, count: int = 0, last: int = 0, save: int = 0, scores: int = 0
) -> None:
    """Take `count` steps, or go up to step `last`. After a `save`, die at the next step.

    With `scores`, the run then finishes, and so has its closing eval.
    """
    launch = engine._tpuloop
    for taken, state in enumerate(engine.steps(), 1):
        backend, batch = launch.backend, launch.feed.latest
        assert batch is not None
        launch.checkpointer.wait()
        row = {
            "step": state.step,
            "rank": engine.rank,
            "setup": _setup(engine, backend),
            "facts": dict(_facts(state, backend, batch, launch.stepper.read())),
        }
        (notes / f"{state.step}-{engine.rank}.json").write_text(json.dumps(row))
        if state.step == save:
            engine.request_save()
        elif save and state.step > save:
            (notes / "killed").touch()
            backend.group.all_gather(None)  # every rank has written its row
            os.kill(os.getpid(), signal.SIGKILL)
        elif taken == count or state.step == last:
            engine.request_stop(finished=bool(scores))


def _size_up(engine: Engine, notes: Path, chips: int) -> None:
    """Build the job, and work out what each of `chips` chips would hold."""

    def without_values(_: Layout, module: nn.Module, _values: Any, place: Any) -> None:
        blanks = [each for each in module.parameters() if each.is_meta]
        real = (
            nn.Parameter(p.new_zeros((), device="cpu").expand_as(p), p.requires_grad)
            for p in blanks
        )
        replace_tensors(module, zip(blanks, real, strict=True))
        place(module)

    def split(choose: Callable[[torch.Size], int | None]) -> memory.Shard:
        def shard(tensor: Tensor) -> Sequence[int]:
            dim = choose(tensor.shape) if isinstance(tensor, nn.Parameter) else None
            return tensor.shape if dim is None else Box.chunk(tensor.shape, dim, 0, chips).shape

        return shard

    check_batch_size(engine.config, chips)
    Layout.place_and_fill = without_values  # type: ignore[method-assign, assignment]
    engine._tpuloop.load("init")
    layouts = {
        "without parallel.shard": split(lambda _: None),
        "with it, on torch_xla": split(lambda shape: split_dim(shape, chips)),
        "with it, elsewhere": split(lambda shape: 0 if shape else None),
    }
    sizes = {how: str(memory.footprint(engine.state, shard)) for how, shard in layouts.items()}
    (notes / "sizes.json").write_text(json.dumps({"step": 0, "rank": 0, "sizes": sizes}))


def _measure(engine: Engine, notes: Path) -> None:
    _without_dropout(engine)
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
            "values": engine._tpuloop.stepper.read(),
            "draws": any(draws),
            "rounds": rounds or engine._tpuloop.backend.device.fp32_is_bf16(),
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
        "memory": memory.check_fit(engine.config, engine.state, backend),
        "versions": entries.versions(engine.state),
        "layout": f"{backend.description}; {precision}; compile {'on' if train.compile else 'off'}",
    }


def _facts(
    state: State, backend: Backend, batch: TrainBatch, values: dict[str, float]
) -> Iterator[tuple[str, Any]]:
    """In the order in which a step makes them, so that the first to differ is nearest the cause."""
    tensors = [tensor for micro in batch.micro_batches for tensor in micro.tensors]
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
    return [tensor_checksum(tensor) for tensor in tensors]


def main() -> None:
    parent, config, overrides, notes, plan = json.loads(sys.argv[1])
    die_with_parent(parent)
    try:
        engine = Engine(config, *overrides)
        work: Any = _measure if plan.pop("measure", 0) else _size_up if "chips" in plan else follow
        run_on_ranks(engine.config, functools.partial(work, engine, Path(notes), **plan))
    except Error as error:
        status, text = describe(error)
        print(text, file=sys.stderr)
        sys.exit(status)


def _without_dropout(engine: Engine) -> None:
    """Have an engine train without dropout, and log its gradient norms. It changes this process."""
    setup, before_optimizer_step = engine.setup, engine.before_optimizer_step

    def set_up_without_dropout() -> None:
        setup()
        for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"):
            setattr(F, name, lambda input, *_, **__: input)
        for module in (each for root in engine.state.modules() for each in root.modules()):
            is_depth = type(module).__name__ == "StochasticDepth"
            for name, value in vars(module).items():
                if isinstance(value, float) and ("drop" in name or (is_depth and name == "p")):
                    setattr(module, name, 0.0)

    def log_norm(optimizer: Optimizer) -> None:
        grads = gradients(parameters_of(optimizer))
        name = engine.state.name_of(optimizer)
        norm = sum(map(_sum_of_squares, grads), torch.zeros((), device=engine.device)).sqrt()
        engine.log(**{_NORM if name == "optimizer" else f"{_NORM} of {name}": norm})
        before_optimizer_step(optimizer)

    vars(engine).update(setup=set_up_without_dropout, before_optimizer_step=log_norm)


def _sum_of_squares(grad: Tensor) -> Tensor:
    total: Any = (grad.coalesce().values() if grad.is_sparse else grad).float().square().sum()
    return total.full_tensor() if hasattr(total, "full_tensor") else total
