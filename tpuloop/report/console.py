"""What the user sees: a progress bar on a terminal or in a notebook, and plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from tpuloop.process import STREAM_ERRORS, in_notebook, warn, write_line

_BAR = "{percentage:3.0f}%|{bar}| {n}/{total}, {remaining} left"


class Console:
    """Says nothing unless `speaks`, which only rank 0 does."""

    def __init__(self, speaks: bool, traces: bool) -> None:
        self.speaks, self._traces = speaks, traces
        self._bar: Any = None
        self._said: set[str] = set()
        self._total: int | None = None
        self._batch_size = 0
        self._mark = 0, time.monotonic()  # the step and the time of the last line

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
        self._mark = step, time.monotonic()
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

    def show_step(self, step: int, values: Mapping[str, float]) -> None:
        since, then = self._mark
        now = time.monotonic()
        self._mark = step, now
        rate = (step - since) / max(now - then, 1e-9)
        text = f"{in_words(values)}, {rate * self._batch_size:,.0f} samples/s"
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
        elif self._total is None:
            self.say(f"step {step}: {text}")
        else:
            left = tqdm.format_interval((self._total - step) / rate)
            self.say(f"step {step}/{self._total}: {text}, {left} left")

    def end(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _on_terminal() -> bool:
    with contextlib.suppress(*STREAM_ERRORS):
        return sys.stdout.isatty()
    return False


def in_words(values: Mapping[str, float]) -> str:
    words = []
    for name, value in values.items():
        number = f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
        words.append(f"{name.partition('/')[2]} {number}")
    return ", ".join(words)
