"""Facts about this process that several parts need."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
from collections.abc import Iterator

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int, _worker_number: int = 0) -> None:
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
    from tqdm import tqdm

    tqdm.write(f"warning: {message}", file=sys.stderr)
