"""One launch of `tpuloop verify`: train, and after each step write down what it did."""

import functools
import itertools
import json
import os
import pickle
import random
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpuloop.checkpoint import snapshot
from tpuloop.checkpoint.manifest import checksum
from tpuloop.checkpoint.slices import raw
from tpuloop.engine import Engine
from tpuloop.errors import Error
from tpuloop.loop import capture
from tpuloop.loop.run import Run
from tpuloop.process import die_with_parent
from tpuloop.runtime.supervisor import supervise

_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_ENGINES_OWN = ("config", "state", "_run", "_live")
_DEPTH, _WIDTH = 4, 64  # how far attributes are searched


def follow(engine: Engine, notes: Path, count: int = 0, last: int = 0, save: int = 0) -> None:
    """Take `count` steps, or go up to step `last`. After a `save`, die at the next step."""
    for taken, state in enumerate(engine._open_loop(hand_over=True), 1):
        run = engine._started
        run.saver.wait()
        row = {
            "step": state.step,
            "rank": run.ranks.rank,
            "facts": dict(_facts(run)),
            "attributes": dict(_attributes(engine, run)),
            "generators": [
                path
                for name, root in (("data.train", run.train_data), ("data.collate", run.collate))
                for path, value in _leaves(name, root, set())
                if isinstance(value, _GENERATORS)
            ],
        }
        (notes / f"{state.step}-{run.ranks.rank}.json").write_text(json.dumps(row))
        if state.step == save:
            engine.request_save()
        elif save and state.step > save:
            (notes / "killed").touch()
            run.ranks.gather(None)  # every rank has written its row
            os.kill(os.getpid(), signal.SIGKILL)
        elif taken == count or state.step == last:
            engine.request_stop()


def _facts(run: Run) -> Iterator[tuple[str, Any]]:
    """In the order in which a step makes them, so that the first to differ is nearest the cause."""
    tensors = run.backend.read([tensor for batch in run.batches for tensor in batch.tensors])
    yield "the batch", _digest(tensors)
    values = run.step_values()
    yield "the learning rate", repr(values.pop("train/lr"))
    yield "the loss", repr(values.pop("train/loss", None))
    yield (
        "the learning rate that follows",
        repr([g.get("lr") for g in run.state.optimizer.param_groups]),
    )
    taken = snapshot.take(capture.items(run), run.backend, run.ranks.rank)
    for key, slices in taken.slices.items():
        yield f"the tensor {key}", _digest([part.data for part in slices])
    for name, entry in taken.entries.items():
        yield f"the state of {name}", checksum(json.dumps(entry.trees).encode())
    yield from ((f"the logged {name}", repr(value)) for name, value in values.items())


def _attributes(engine: Engine, run: Run) -> Iterator[tuple[str, str]]:
    """The values that hang on the engine and its model, and that no checkpoint holds."""
    objects = run.state._objects().values()
    saved = [run.train_data, run.eval_data, run.config, engine, run.state, *objects]
    saved += [
        t for obj in objects if isinstance(obj, nn.Module) for t in snapshot.state_of(obj).values()
    ]
    seen = set(map(id, saved))
    roots = {f"self.{k}": v for k, v in vars(engine).items() if k not in _ENGINES_OWN}
    for path, module in run.state.model.named_modules(prefix="model"):
        seen.add(id(module))
        own = {k: v for k, v in vars(module).items() if not k.startswith("_")} | module._buffers
        roots |= {f"{path}.{name}": value for name, value in own.items()}
    for name, root in roots.items():
        values = [_value(value, run) for _, value in _leaves(name, root, seen)]
        yield name, checksum(repr(values).encode())


def _leaves(path: str, value: Any, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, int | float | str):
        yield path, value
    elif id(value) not in seen and depth < _DEPTH and not isinstance(value, type | type(sys)):
        seen.add(id(value))
        if isinstance(value, (Tensor, np.ndarray, np.generic, *_GENERATORS)):
            yield path, value
            return
        if isinstance(value, Optimizer):
            value = value.state
        if isinstance(value, list | tuple | dict):
            yield path, len(value)
        fields = dict(enumerate(value[:_WIDTH])) if isinstance(value, list | tuple) else value
        fields = fields if isinstance(fields, dict) else getattr(value, "__dict__", {})
        for name, item in itertools.islice(fields.items(), _WIDTH):
            yield from _leaves(
                f"{path}.{name if isinstance(name, str | int) else ''}", item, seen, depth + 1
            )


def _value(value: Any, run: Run) -> object:
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, Tensor):
        return _digest([part.data for part in run.backend.snapshot([value])[0]])
    return value if isinstance(value, int | float | str) else checksum(pickle.dumps(value))


def _digest(tensors: list[Tensor]) -> list[str]:
    return [checksum(raw(tensor.contiguous())) for tensor in tensors]


def main() -> None:
    parent, config, overrides, notes, plan = json.loads(sys.argv[1])
    die_with_parent(parent)
    try:
        engine = Engine(config, *overrides)
        work = functools.partial(follow, engine, Path(notes), **plan)
        parallel = engine.config.parallel
        supervise(
            work, parallel.processes, parallel.timeout_s
        ) if engine._needs_launch() else work()
    except Error as error:
        print(error, file=sys.stderr)
        sys.exit(error.status)


if __name__ == "__main__":
    from tpuloop.cli import probe  # so that ranks can import `follow` by its name

    probe.main()
