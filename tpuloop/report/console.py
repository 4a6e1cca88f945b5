"""What the user sees: a progress bar on a terminal or in a notebook, and plain lines elsewhere."""

import contextlib
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from tpuloop.process import STREAM_ERRORS, in_notebook, warn, write_line

_LONGEST_TEXT = 400
_BAR = "{percentage:3.0f}%|{bar}| {n}/{total}, {remaining} left"


class Console:
    """Says nothing unless `speaks`, which only rank 0 does."""

    def __init__(self, speaks: bool, traces: bool) -> None:
        self.speaks, self._traces = speaks, traces
        self._bar: Any = None
        self._said: set[str] = set()
        self._total: int | None = None
        self._batch_size = 0

    def say(self, text: str) -> None:
        if self.speaks:
            write_line(text, sys.stdout)

    def warn(self, text: str) -> None:
        if self.speaks:
            warn(text)

    def announce_compile(self, what: str) -> None:
        text = f"XLA is compiling {what}, which can take minutes for a large model."
        if self._traces and text not in self._said:
            self._said.add(text)
            self.say(text)

    def warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.warn(text)

    def begin(self, step: int, total: int | None, batch_size: int) -> None:
        self._total, self._batch_size = total, batch_size
        if self.speaks and (_on_terminal() or in_notebook()):
            self._bar = tqdm(
                initial=step,
                total=total,
                file=sys.stdout,
                dynamic_ncols=True,
                bar_format=(_BAR if total else "step {n}") + "{postfix}",
            )

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def show_step(self, step: int, values: Mapping[str, float], speed: Mapping[str, float]) -> None:
        parts = [in_words(values)]
        for unit in ("samples", "tokens"):
            if rate := speed.get(f"speed/{unit}_per_s"):
                parts.append(f"{rate:,.0f} {unit}/s" if rate >= 10 else f"{rate:.2g} {unit}/s")
        if mfu := speed.get("speed/mfu"):
            parts.append(f"MFU {100 * mfu:.3g}%")
        text = ", ".join(parts)
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
        elif self._total is None or not speed:
            self.say(f"step {step}: {text}")
        else:
            samples = (self._total - step) * self._batch_size
            left = tqdm.format_interval(samples / speed["speed/samples_per_s"])
            self.say(f"step {step}/{self._total}: {text}, {left} left")

    def end(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _on_terminal() -> bool:
    with contextlib.suppress(*STREAM_ERRORS):
        return sys.stdout.isatty()
    return False


def in_words(values: Mapping[str, Any]) -> str:
    words = []
    for name, value in values.items():
        if isinstance(value, str):  # quoted, so that it cannot steer a terminal
            shown = repr(value if len(value) <= _LONGEST_TEXT else f"{value[:_LONGEST_TEXT]}...")
        elif isinstance(value, list):
            shown = reprlib.repr(value)
        else:
            shown = f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
        words.append(f"{name.partition('/')[2]} {shown}")
    return ", ".join(words)
