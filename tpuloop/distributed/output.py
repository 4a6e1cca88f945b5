"""Standard output and error that are closed, full or blocked cost a run nothing but its words.

The guard replaces `write` on the files beneath the two streams. So it also covers a hook's
`print`, a progress bar, and a logging handler that took hold of a stream long before.
"""

import atexit
import contextlib
import functools
import io
import os
import queue
import select
import stat
import sys
import threading
from collections.abc import Iterator
from typing import Any

from tpuloop.process import STREAM_ERRORS

_WRITE_S = 0.2  # how long a write waits for a reader that was keeping up
_EXIT_S = 3.0  # how long an exit waits for a reader that takes nothing
_BACKLOG_BYTES = 16 * 2**20


class _Outlet:
    """A file, pipe or terminal. If both streams go to it they share it, to stay in order."""

    def __init__(self, name: str, can_block: bool) -> None:
        self._name, self._can_block = name, can_block
        self._lost = False
        self._pid = 0  # of the process that has the thread: a forked worker needs its own
        self._given = self._taken = 0  # in bytes
        self._caught_up = threading.Event()
        self._caught_up.set()

    def write(self, descriptor: int, data: Any) -> int:
        """Never raises. What the reader does not take at once is kept for it."""
        data = bytes(data)
        if not self._can_block:
            self._send(descriptor, data)
            return len(data)
        if self._pid != os.getpid():
            self._start()
        behind = self._given - self._taken
        if behind > _BACKLOG_BYTES:
            self._lose("nothing is reading it")
            return len(data)
        self._given += len(data)
        self._caught_up = sent = threading.Event()
        self._backlog.put((descriptor, data, sent))
        if not behind:  # so that the words are out, should the process crash next
            sent.wait(_WRITE_S)
        return len(data)

    def drain(self) -> None:
        """Wait for as long as the reader keeps taking something."""
        taken = self._taken
        while self._pid == os.getpid() and not self._caught_up.wait(_EXIT_S):
            if taken == self._taken:
                self._caught_up = threading.Event()
                self._caught_up.set()
                self._lose("nothing is reading it")
            taken = self._taken

    @property
    def is_sound(self) -> bool:
        return not self._lost and self._given == self._taken

    def stuck_at(self) -> int | None:
        """How much the reader has taken, if more is waiting for it."""
        return self._taken if self._given > self._taken else None

    def close(self) -> None:
        if self._pid == os.getpid():
            self._backlog.put(None)

    def _start(self) -> None:
        self._pid, self._given, self._taken = os.getpid(), 0, 0
        self._backlog: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._pump, name="tpuloop-output", daemon=True).start()

    def _pump(self) -> None:
        for descriptor, data, sent in iter(self._backlog.get, None):
            for start in range(0, len(data), select.PIPE_BUF):
                piece = data[start : start + select.PIPE_BUF]
                self._send(descriptor, piece)
                self._taken += len(piece)
            sent.set()

    def _send(self, descriptor: int, data: bytes) -> None:
        try:
            while data:
                try:
                    data = data[os.write(descriptor, data) :]
                except BlockingIOError:  # another program has made it non-blocking
                    select.select([], [descriptor], [])
        except OSError as error:
            self._lose(str(error.strerror))

    def _lose(self, why: str) -> None:
        if not self._lost:
            self._lost = True
            interject(f"warning: some of {self._name} is lost ({why}). That does not stop the run.")


_outlets: dict[tuple[int, int], _Outlet] = {}  # by device and inode
_files: dict[io.FileIO, _Outlet] = {}
_users: list[object] = []


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Inside, no write to standard output or error raises or blocks."""
    _fill_closed()
    user = object()
    _users.append(user)
    for stream in _streams():
        with contextlib.suppress(*STREAM_ERRORS):
            _guard(stream)
    try:
        yield
    finally:
        _users.remove(user)
        if not _users:
            _release()


def interject(line: str) -> None:
    """Write to standard error past its buffer, whose lock the interrupted code may hold."""
    data = f"{line}\n".encode(errors="backslashreplace")
    for file, outlet in list(_files.items()):
        if not file.closed and file.fileno() == 2:
            outlet.write(2, data)
            return


def unread() -> list[int]:
    """For each reader that is behind, how far it has come."""
    places = [outlet.stuck_at() for outlet in list(_outlets.values())]
    return [place for place in places if place is not None]


def drain() -> None:
    """Give the readers what they will still take, before the process ends."""
    _flush()
    for outlet in list(_outlets.values()):
        outlet.drain()


def _streams() -> list[Any]:
    return [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]


def _fill_closed() -> None:
    """After `>&-`, the next file to be opened would become standard output: a checkpoint, say."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115 (it stays open)


def _guard(stream: Any) -> None:
    if not isinstance(stream, io.TextIOWrapper):  # a notebook's, or one that captures
        return
    file = getattr(stream.buffer, "raw", stream.buffer)
    if isinstance(file, io.FileIO) and file not in _files:
        descriptor = file.fileno()
        facts = os.fstat(descriptor)
        can_block = file.isatty() or stat.S_ISFIFO(facts.st_mode) or stat.S_ISSOCK(facts.st_mode)
        name = "standard error" if descriptor == 2 else "standard output"
        outlet = _outlets.setdefault((facts.st_dev, facts.st_ino), _Outlet(name, can_block))
        _files[file] = outlet
        file.write = functools.partial(outlet.write, descriptor)  # type: ignore[method-assign]
    c_locale = stream.errors == "surrogateescape" and stream.encoding == "ascii"
    if stream.errors == "strict" or c_locale:
        stream.reconfigure(errors="backslashreplace")


def _flush() -> None:
    for stream in _streams():
        with contextlib.suppress(*STREAM_ERRORS, RuntimeError):
            stream.flush()


def _release() -> None:
    """An outlet that is in trouble stays guarded, or Python's last flush would spoil the exit."""
    _flush()
    for file, outlet in list(_files.items()):
        if outlet.is_sound:
            del file.write, _files[file]
    for key, outlet in list(_outlets.items()):
        if outlet not in _files.values():
            _outlets.pop(key).close()


@atexit.register
def _at_exit() -> None:
    """Threads are about to stop, so from here on a sound outlet is written to directly."""
    if _files:
        drain()
        _release()
