"""Watch a save or a restore: bytes that move are a sign of life, and a long one shows its pace."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tqdm import tqdm

from tpuloop.checkpoint.storage import Storage

_POLL_S = 0.25
FIRST_LINE_S, LINE_EVERY_S = 10.0, 30.0


class Watcher(NamedTuple):
    on_life: Callable[[], None] = lambda: None
    say: Callable[[str], None] = lambda _: None

    @contextlib.contextmanager
    def watching(self, storage: Storage, what: str, total: int) -> Iterator[None]:
        """`total` is about the bytes that this process will move."""
        done, began = threading.Event(), time.monotonic()
        files, wire = storage.moved, storage.on_the_wire()

        def watch() -> None:
            moved, line_at = (0, 0), FIRST_LINE_S
            while not done.wait(_POLL_S):
                if moved != (moved := (storage.moved - files, storage.on_the_wire() - wire)):
                    self.on_life()
                if (seconds := time.monotonic() - began) > line_at:
                    line_at = seconds + LINE_EVERY_S
                    self.say(f"{what}: {pace(*moved, total, seconds)}")

        threading.Thread(target=watch, name="tpuloop-progress", daemon=True).start()
        try:
            yield
        finally:
            done.set()


def in_bytes(count: float) -> str:
    return tqdm.format_sizeof(count, "B")


def pace(complete: int, on_the_wire: int, total: int, seconds: float) -> str:
    moved = max(complete, on_the_wire)
    total = max(complete, total) if total else moved
    if moved > 1.1 * total:  # retries, so no end can be told
        return f"{in_bytes(complete)} of {in_bytes(total)} complete, after moving {in_bytes(moved)}"
    moved = min(moved, total)
    text = f"{in_bytes(moved)} of {in_bytes(total)}"
    if not moved:
        return text
    left = tqdm.format_interval((total - moved) * seconds / moved)
    return f"{text}, {in_bytes(moved / seconds)}/s, {left} left"
