"""Say once, with the cause, what makes a run slow."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WARM_UP = 5  # steps of a launch that are expected to compile
_SPARE_COMPILES = 3  # XLA also compiles anew when a rate reaches exactly 0, and the like
_FIRST_LOOKS, _LOOK_EVERY = 64, 17  # a prime, so that it meets hooks that act every n steps
_LONGEST_SEARCH = 200  # steps
_READS = {"item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__", "__index__"}
_READS |= {"__format__", "__repr__", "to"}


class Counters(Protocol):
    """XLA's. `compiles` is cheap, and `read` is not."""

    def compiles(self) -> int: ...

    def read(self) -> Any: ...


class XlaDiagnostics:
    def __init__(self, counters: Counters, warn: Callable[[str], None], padded: bool) -> None:
        """`padded` says that batch shapes are known to be few."""
        self._counters, self._warn, self._padded = counters, warn, padded
        self._steps = self._odd_compiles = self._searched = 0
        self._said: set[str] = set()
        self._shapes: list[Any] = []
        self._seen: set[Any] = set()

    @contextlib.contextmanager
    def step(
        self, number: int, batches: Sequence[Sequence[Tensor]], names: Callable[[int], list[str]]
    ) -> Iterator[None]:
        """Goes around a step. `names(n)` gives the fields of micro-batch n's tensors."""
        self._steps += 1
        searching = self._searched and "read" not in self._said
        looks = searching or self._steps < _FIRST_LOOKS or number % _LOOK_EVERY == 0
        compiles, before = self._counters.compiles(), looks and self._counters.read()
        if searching:
            with _ReadFinder() as finder:
                yield
            self._report_read(finder.where)
        else:
            yield
        change = None if "compile" in self._said else self._new_shape(batches, names)
        if self._counters.compiles() > compiles and self._steps > _WARM_UP:
            self._report_compile(number, change)
        if before:
            now = self._counters.read()
            if fallbacks := now.fallbacks_since(before):
                self._once(
                    "fallback",
                    f"XLA lacks {', '.join(fallbacks)}, so each such step stops to run it on "
                    "the CPU. Write it with other operations.",
                )
            elif now.reads > before.reads:
                self._searched = self._searched or 1

    def _new_shape(
        self, batches: Sequence[Sequence[Tensor]], names: Callable[[int], list[str]]
    ) -> str | None:
        change = None
        for number, tensors in enumerate(batches):
            shapes = [tensor.shape for tensor in tensors]
            if shapes != self._shapes and tuple(shapes) not in self._seen:
                self._seen.add(tuple(shapes))
                change = "the batch's fields changed"
                for name, old, new in zip(names(number), self._shapes, shapes, strict=False):
                    if old != new:
                        change = f"{name} changed its shape from {list(old)} to {list(new)}"
                        break
            self._shapes = shapes
        return change

    def _report_compile(self, step: int, change: str | None) -> None:
        self._odd_compiles += change is None
        if change and not self._padded:
            advice = "Pad batches to a few fixed shapes, as tpuloop.PadCollate does."
            self._once("compile", f"XLA compiled again at step {step}: {change}. {advice}")
        elif self._odd_compiles > _SPARE_COMPILES:
            self._once(
                "compile",
                f"XLA compiled again at step {step}, and not because of the batch's shape. A hook "
                "probably takes another branch, or makes a tensor of another size, at some steps.",
            )

    def _report_read(self, where: str | None) -> None:
        self._searched += 1
        if where or self._searched > _LONGEST_SEARCH:
            self._once(
                "read",
                f"a step reads a value back from the device{f' at {where}' if where else ''}, "
                "which stalls XLA and runs part of the step twice. Keep it as a tensor, or give "
                "it to self.log().",
            )

    def _once(self, kind: str, text: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self._warn(text)


class _ReadFinder(TorchFunctionMode):
    """Slows every operation a little, so it is used only once the counters have shown a read."""

    where: str | None = None

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        reads = getattr(function, "__name__", "") in _READS and getattr(args[0], "is_xla", False)
        if reads and not getattr(result, "is_xla", False) and self.where is None:
            self.where = _users_line()
        return result


def _users_line() -> str | None:
    """The innermost line outside torch, or failing that, inside it. None if the read is ours."""
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frames = traceback.extract_stack()[:-2]
    called = frames[max(n for n, f in enumerate(frames) if f.filename.startswith(ours)) + 1 :]
    outside = [f for f in called if not f.filename.startswith(os.path.dirname(torch.__file__))]
    return next((f"{f.filename}, line {f.lineno}" for f in reversed(outside or called)), None)


def data_warning(seconds: Mapping[str, float], steps: int, workers: int) -> str | None:
    """`seconds` is where the time of the last `steps` steps went."""
    data, total = seconds.get("data", 0), seconds.get("data", 0) + seconds.get("training", 0)
    if steps < 20 or data < max(2, 0.6 * total, 0.005 * steps):  # workers cost milliseconds too
        return None
    return (
        f"the loop spends {data / total:.0%} of its time waiting for data. "
        f"Raise data.workers (now {workers}), or make samples cheaper to load."
    )
