"""Errors whose message is the whole story, and how any error is shown."""

import difflib
import signal
import traceback
from collections.abc import Iterable, Iterator

from tpuloop.redact import scrub

RUN_AGAIN = 175  # an exit status. Like a signal's it is over 128, and no signal has that number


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


class Transient(Error):
    """The machines have failed, and not the job, so the same command may well go on."""

    status = RUN_AGAIN


class OutOfStep(Error):
    """The ranks did not run the same parts of a model that they compute together."""


class Interrupted(SystemExit):
    """A signal ended the run. Uncaught, it exits with the shell's status for that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


def on_all_ranks(error: Exception) -> Exception:
    """Mark an error that all ranks raise together, between steps, so that they can still save."""
    vars(error)["on_all_ranks"] = True
    return error


def is_on_all_ranks(error: Exception) -> bool:
    return "on_all_ranks" in vars(error)


def error_with_status(status: int, text: str) -> Error:
    """The reverse of `describe`, for an error in another process."""
    error = ConfigError(text) if status == ConfigError.status else Error(text)
    error.status = status
    return error


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those from which it was raised."""
    while error is not None:
        yield error
        error = error.__cause__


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


def brief(error: Exception) -> str:
    """An exception and where it was raised, on one line."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    real = [frame for frame in frames if "importlib" not in frame.filename]
    where = f" ({real[-1].filename}, line {real[-1].lineno})" if real else ""
    return f"{type(error).__name__}: {error}{where}"
