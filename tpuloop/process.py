"""This process: what it prints, and whether a person is watching it."""

import contextlib
import ctypes
import functools
import gc
import io
import os
import reprlib
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from tpuloop.redact import scrub

# Each asks a run to save and stop. Windows lacks some. The warnings are Slurm's, before a limit.
WARNING_SIGNALS = tuple(each for each in signal.Signals if each.name in ("SIGUSR1", "SIGUSR2"))
STOP_SIGNALS = WARNING_SIGNALS + tuple(
    each for each in signal.Signals if each.name in ("SIGHUP", "SIGINT", "SIGTERM")
)
# For the code of each step, where making a new one would show in the time.
NO_CONTEXT = contextlib.nullcontext()
_PR_SET_PDEATHSIG = 1
# What a stream raises if it is broken, closed or None.
STREAM_ERRORS = OSError, ValueError, AttributeError

_LONGEST_TEXT = 400

_speaks = True  # only rank 0 does
_said: set[str] = set()  # in this launch
_lost: set[int] = set()  # the descriptors on which a write has failed


def die_with_parent(parent: int) -> None:
    """Have Linux kill this process when `parent` dies, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before we asked
        os._exit(1)


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """Importing torch makes a million lasting objects, which the collector would scan for ever."""
    gc.disable()
    try:
        import torch._dynamo  # noqa: F401 (every torch optimizer will)

        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def watching(count: Callable[[], object], on_change: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, a thread calls `on_change` whenever a count of work that is done has moved."""
    done, first = threading.Event(), count()

    def watch(last: object) -> None:
        while not done.wait(0.1):
            if last != (last := count()):
                on_change()

    threading.Thread(target=watch, args=[first], name="tpuloop-progress", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def cache_home(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tpuloop", name)


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def interactive() -> bool:
    """Whether ending this process would take a person's session with it."""
    return in_notebook() or hasattr(sys, "ps1")


def begin_launch(rank: int) -> None:
    global _speaks
    _speaks = rank == 0
    _said.clear()


def say(text: str) -> None:
    """On rank 0."""
    if _speaks:
        write_line(text, sys.stdout)


def say_once(text: str, stream: TextIO | None = None) -> None:
    """On rank 0, and once a launch."""
    if _speaks and text not in _said:
        _said.add(text)
        write_line(text, stream or sys.stdout)


def warn_once(text: str) -> None:
    say_once(f"warning: {text}", sys.stderr)


def warn(text: str) -> None:
    """On any rank. Not `warnings.warn`, since no filter should hide it from whoever runs a job."""
    write_line(f"warning: {text}", sys.stderr)


def write_line(text: str, stream: TextIO) -> None:
    """Write above any progress bar."""
    with contextlib.suppress(*STREAM_ERRORS):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        tqdm.write(scrub(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()


def interject(line: str) -> None:
    """Write to standard error past its buffer, whose lock the interrupted code may hold."""
    with contextlib.suppress(OSError):
        os.write(2, f"{line}\n".encode(errors="backslashreplace"))


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(*STREAM_ERRORS, RuntimeError):
            stream.flush()


def shows_bars() -> bool:
    """Whether a person is watching, in a terminal or a notebook."""
    with contextlib.suppress(*STREAM_ERRORS):
        return in_notebook() or sys.stdout.isatty()
    return False


def in_words(values: Mapping[str, Any]) -> str:
    """A row of metrics."""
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


def in_bytes(count: float) -> str:
    return tqdm.format_sizeof(count, "B")


@contextlib.contextmanager
def guarded_output() -> Iterator[None]:
    """Inside, no write to standard output or error raises.

    It replaces `write` on the files beneath the streams. So it also covers a hook's `print`, and a
    logging handler that took hold of a stream long before.
    """
    # After `>&-`, the next file to be opened would become standard output: a checkpoint, say.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    files: list[Any] = []
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115 (it stays open)
        stream = getattr(sys, name)
        with contextlib.suppress(*STREAM_ERRORS):  # a notebook's has no file
            file = getattr(stream.buffer, "raw", stream.buffer)
            if isinstance(file, io.FileIO) and "write" not in vars(file):
                vars(file)["write"] = functools.partial(_write, file.fileno())
                files.append(file)
            if stream.errors == "strict" or stream.encoding == "ascii":
                stream.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        flush()
        for file in files if not _lost else ():  # or Python's last flush would spoil the exit
            del file.write


def _write(descriptor: int, data: Any) -> int:
    try:
        return os.write(descriptor, data)
    except BlockingIOError:  # another program has made it non-blocking
        select.select([], [descriptor], [])
        return _write(descriptor, data)
    except OSError as error:
        if descriptor not in _lost:
            _lost.add(descriptor)
            name = "standard error" if descriptor == 2 else "standard output"
            interject(
                f"warning: some of {name} is lost ({error.strerror}). That does not stop the run."
            )
        return len(data)
