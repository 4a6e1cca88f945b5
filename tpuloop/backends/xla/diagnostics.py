"""Say once, with the cause, what makes steps slow on XLA, or makes them fail."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tpuloop.backends.diagnostics import Recompiles, advice_on_read, users_line
from tpuloop.backends.xla import counters
from tpuloop.errors import Error
from tpuloop.trees import Packed

_FIRST_LOOKS, _LOOK_EVERY = 64, 17  # a prime, so that it meets hooks that act every n steps
_LONGEST_SEARCH = 200  # steps
_READS = counters.READING_METHODS | {"to"}


class Diagnostics:
    def __init__(self, warn: Callable[[str], None], few_shapes: bool) -> None:
        self._warn, self._recompiles = warn, Recompiles("XLA", warn, few_shapes)
        self._steps = self._searched = 0
        self._said: set[str] = set()

    @contextlib.contextmanager
    def step(self, number: int, batches: Sequence[Packed]) -> Iterator[None]:
        self._steps += 1
        searching = self._searched > 0 and "read" not in self._said
        looks = searching or self._steps < _FIRST_LOOKS or number % _LOOK_EVERY == 0
        compiles = counters.compiles()
        before = counters.read() if looks else None  # too slow for every step
        try:
            if searching:
                with _ReadFinder() as finder:
                    yield
                self._report_read(finder.where)
            else:
                yield
        except (RuntimeError, ValueError) as error:
            _blame_float64(error, batches[0])
            raise
        self._recompiles.after_step(number, batches, counters.compiles() > compiles)
        if before is not None:
            self._check_counters(before, counters.read())

    def _check_counters(self, before: counters.Counts, now: counters.Counts) -> None:
        if fallbacks := now.fallbacks_since(before):
            self._once(
                "fallback",
                f"XLA lacks {', '.join(fallbacks)}, so each such step stops to run it on the CPU. "
                "Write it with other operations.",
            )
        elif now.reads > before.reads and not self._searched:
            self._searched = 1  # the next steps look for the line

    def _report_read(self, where: str | None) -> None:
        self._searched += 1
        if where or self._searched > _LONGEST_SEARCH:
            at = f" at {where}" if where else ""
            self._once(
                "read",
                f"a step reads a value back from the device{at}, which stalls XLA and runs part "
                f"of the step twice. {advice_on_read(where or '')}",
            )

    def _once(self, kind: str, text: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self._warn(text)


def _blame_float64(error: Exception, batch: Packed) -> None:
    """XLA's compiler names only its own operations when it meets float64 beside float32."""
    fields = zip(batch.outline.names(), batch.tensors, strict=False)
    names = [name for name, tensor in fields if tensor.dtype == torch.float64]
    if names and re.search(r"f64\b|\bF64\b", str(error)):
        raise Error(
            f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} float64, which XLA could "
            "not compile together with the rest of the step. NumPy's arrays are float64 unless "
            "told otherwise: convert to float32 in the dataset or in the collate function. In a "
            "notebook, restart the kernel too: XLA cannot go on after a failed compile."
        ) from error


class _ReadFinder(TorchFunctionMode):
    """Slows every operation a little, so it is used only once the counters have shown a read."""

    where: str | None = None

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        reads = getattr(function, "__name__", "") in _READS and getattr(args[0], "is_xla", False)
        if reads and not getattr(result, "is_xla", False) and self.where is None:
            self.where = users_line(traceback.extract_stack()[:-1])
        return result
