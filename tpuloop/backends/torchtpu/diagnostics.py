"""Say once, with the cause, what makes steps slow on TorchTPU."""

import contextlib
import os
import traceback
from collections.abc import Iterator, Sequence

import torch

from tpuloop.backends import dynamo
from tpuloop.backends.device import Say
from tpuloop.backends.diagnostics import Recompiles, advice_on_read, users_line
from tpuloop.backends.torchtpu import private
from tpuloop.trees import Packed

_FIRST_LOOKS, _LOOK_EVERY = 8, 101  # a prime, so that it meets hooks that act every n steps
_COLLECTIVES = os.path.dirname(torch.distributed.__file__)


class Diagnostics:
    def __init__(self, warn: Say, few_shapes: bool) -> None:
        self._warn, self._recompiles = warn, Recompiles("TorchTPU", warn, few_shapes)
        self._steps = 0
        self._read_at: str | None = None

    @contextlib.contextmanager
    def step(self, number: int, batches: Sequence[Packed]) -> Iterator[None]:
        self._steps += 1
        is_due = 1 < self._steps <= _FIRST_LOOKS or number % _LOOK_EVERY == 0
        looks = is_due and self._read_at is None
        compiles, traces = private.compiles(), dynamo.traces()
        with private.before_each_read(self._note_read) if looks else contextlib.nullcontext():
            yield
        why = dynamo.why_traced_again() if dynamo.traces() > traces else None
        self._recompiles.after_step(number, batches, private.compiles() > compiles, why)
        if looks and self._read_at:
            self._warn(
                f"a step reads a value back from the device at {self._read_at}, so the TPU waits "
                f"for the host. {advice_on_read(self._read_at)}"
            )

    def _note_read(self) -> None:
        frames = traceback.extract_stack()[:-2]
        if not any(frame.filename.startswith(_COLLECTIVES) for frame in frames):
            self._read_at = self._read_at or users_line(frames)
