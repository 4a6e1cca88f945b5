"""Facts about this process that several parts need."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
from collections.abc import Iterator
from typing import TextIO

from tpuloop.redact import scrub

# Each asks a run to save and stop. Windows has no SIGHUP.
STOP_SIGNALS = tuple(
    each for each in signal.Signals if each.name in ("SIGHUP", "SIGINT", "SIGTERM")
)
# What a stream raises if it is broken, closed or None.
STREAM_ERRORS = OSError, ValueError, AttributeError

# For the code of each step, where making a new one would show in the time.
NO_CONTEXT = contextlib.nullcontext()
_PR_SET_PDEATHSIG = 1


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
        yield
    finally:
        gc.freeze()
        gc.enable()


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def interactive() -> bool:
    """Whether ending this process would take a person's session with it."""
    return in_notebook() or hasattr(sys, "ps1")


def warn(message: str) -> None:
    """Not `warnings.warn`: these are for whoever runs the job, and no filter should hide them."""
    write_line(f"warning: {message}", sys.stderr)


def write_line(text: str, stream: TextIO) -> None:
    """Write above any progress bar. A stream that cannot take the line is no reason to stop."""
    from tqdm import tqdm

    with contextlib.suppress(*STREAM_ERRORS):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        tqdm.write(scrub(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()
