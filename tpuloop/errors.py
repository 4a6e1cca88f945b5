"""Errors whose message is the whole story, and how any error is shown."""

import difflib
import signal
import traceback
from collections.abc import Iterable

from tpuloop.redact import scrub


class Error(Exception):
    """Shown without a traceback: the message says what happened and what to do."""

    status = 1

    def __str__(self) -> str:
        return scrub(super().__str__())


class ConfigError(Error):
    """The config, the command line or the job that they name cannot be run."""

    status = 2


class BadArgument(ConfigError, ValueError):
    """Of a class that a config may name, and that a program may also build by itself."""


class CheckpointError(Error):
    """State cannot be saved, or a run has no checkpoint that can be read."""


class SharedFailure(Exception):
    """All ranks have stopped together because of `error`, between steps, so they can still save."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Interrupted(SystemExit):
    """A signal ended the run. Uncaught, it exits with the shell's status for that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


def describe(error: BaseException) -> tuple[int, str]:
    """The exit status for an error, and the text that a user should see."""
    if isinstance(error, Error):
        return error.status, "\n".join([str(error), *getattr(error, "__notes__", [])])
    trace = "".join(traceback.format_exception(error)).rstrip()
    for note in getattr(error, "__notes__", []):  # Python 3.10 leaves them out
        trace += "" if note in trace else f"\n{note}"
    return 1, f"the run failed\n{scrub(trace)}"


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word), list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def some(names: Iterable[object], limit: int = 5) -> str:
    """A list short enough for a message."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
