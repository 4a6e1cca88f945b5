"""What the devices that compile need, to say why a step is slow."""

import os
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from tpuloop.process import warn_once
from tpuloop.values import FlatTree

_WARM_UP = 5  # steps of a launch that are expected to compile
_SPARE_COMPILES = 3  # XLA also compiles anew when a rate reaches exactly 0, and the like
_A_HOOK = "A hook probably takes another branch, or makes a tensor of another size, at some steps."
_CURES = {  # by a file of Transformers
    "modeling_rope_utils.py": (
        "Dynamic and long RoPE look at the sequence's length. For sequences within the model's "
        "original length, set the config's rope_type to default."
    ),
}


class Recompiles:
    """Warns once. `few_shapes` says that batches are padded to a few lengths already."""

    def __init__(self, compiler: str, few_shapes: bool) -> None:
        self._compiler, self._few_shapes = compiler, few_shapes
        self._steps, self._odd_compiles, self._has_warned = 0, 0, False
        self._latest: list[torch.Size] = []  # the shapes of the latest micro-batch
        self._seen: set[tuple[torch.Size, ...]] = set()

    def after_step(
        self, number: int, batches: Sequence[FlatTree], compiled: bool, why: str | None = None
    ) -> None:
        """`why` is the compiler's own reason, if it has one."""
        if self._has_warned:
            return
        self._steps += 1
        change = self._change(batches)
        if not (compiled or why) or self._steps <= _WARM_UP:
            return
        self._odd_compiles += change is None
        again = f"{self._compiler} compiled again at step {number}"
        if change and not self._few_shapes:
            advice = "Pad batches to a few fixed shapes, as tpuloop.PadCollate does."
            text = f"{again}: {change}. {advice}"
        elif self._odd_compiles > _SPARE_COMPILES:
            text = f"{again}, and not because of the batch's shape. {why or _A_HOOK}"
        else:
            return
        self._has_warned = True
        warn_once(text)

    def _change(self, batches: Sequence[FlatTree]) -> str | None:
        """What is new about a step's micro-batches, if anything."""
        change = None
        for batch in batches:
            shapes = [tensor.shape for tensor in batch.tensors]
            if shapes != self._latest and tuple(shapes) not in self._seen:
                self._seen.add(tuple(shapes))
                change = "the batch's fields changed"
                names = batch.outline.names()
                for name, old, new in zip(names, self._latest, shapes, strict=False):
                    if old != new:
                        change = f"{name} changed its shape from {list(old)} to {list(new)}"
                        break
            self._latest = shapes
        return change


def advice_on_read(line: str) -> str:
    """What to do about a read from the device at a line that `users_line` gave."""
    path = Path(line.rpartition(", line ")[0])
    if not {"site-packages", "dist-packages"} & set(path.parts):
        return "Keep it as a tensor, or give it to self.log()."
    return _CURES.get(path.name) or (
        "That line is a library's. Results are still right. Look there for a setting that skips "
        'it, such as an experts_implementation other than "eager", or override that method.'
    )


def users_line(frames: Sequence[traceback.FrameSummary]) -> str | None:
    """A stack's innermost line outside torch, or else inside it. None if that line is ours."""
    ours = str(Path(__file__).parents[1]) + os.sep
    own = [n for n, frame in enumerate(frames) if frame.filename.startswith(ours)]
    called = frames[max(own, default=-1) + 1 :]
    if not called:
        return None
    torchs = os.path.dirname(torch.__file__)
    outside = [frame for frame in called if not frame.filename.startswith(torchs)]
    innermost = (outside or called)[-1]
    return f"{innermost.filename}, line {innermost.lineno}"
