"""What the user sees: a progress bar on a terminal or in a notebook, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from tpuloop.process import in_notebook, warn

_BAR = "{percentage:3.0f}%|{bar}| {n}/{total}, {remaining} left"


class Console:
    """Says nothing unless `speaks`, which only rank 0 does."""

    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks
        self._bar: Any = None
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        if self.speaks:
            tqdm.write(text, file=sys.stdout)
            sys.stdout.flush()

    def warn(self, text: str) -> None:
        if self.speaks:
            warn(text)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.warn(text)

    def begin(self, step: int, total: int | None, batch_size: int) -> None:
        self._total, self._batch_size = total, batch_size
        self._mark = step, time.monotonic()
        if self.speaks and (sys.stdout.isatty() or in_notebook()):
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
        (since, then), now = self._mark, time.monotonic()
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


def in_words(values: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name.partition('/')[2]} {value:{',' if isinstance(value, int) else '.4g'}}"
        for name, value in values.items()
    )
