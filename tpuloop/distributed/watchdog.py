"""Nothing hangs: when a rank raises, dies or stalls, all ranks end, and one of them says why."""

import contextlib
import enum
import faulthandler
import os
import re
import sys
import threading
import time
import traceback
from typing import NoReturn

from tpuloop.distributed.group import FAILURE, Board, Group
from tpuloop.distributed.supervisor import supervised
from tpuloop.errors import Interrupted, describe
from tpuloop.process import interactive

_POLL_S = 0.25
_GRACE_S = 3.0  # for other ranks to be heard
_LOST_PEER = re.compile(r"(gloo|NCCL).*(closed by peer|reset by peer|Broken pipe|remote process)")


class Phase(enum.Enum):
    """What a rank can be doing: the words for a stall, and the account that the time goes to."""

    STARTING = "starting", "starting"
    BUILDING = "building the job", "starting"
    RESTORING = "reading a checkpoint", "starting"
    DATA = "waiting for data", "data"
    STEP = "in a step", "training"
    AGREEING = "waiting for the other ranks", "training"
    CALLER = "in the caller's loop over steps()", "training"
    EVAL = "in an eval", "eval"
    COPYING = "copying a checkpoint to the host", "saving"
    WRITING = "waiting for a checkpoint to be written", "saving"

    def __init__(self, words: str, account: str) -> None:
        self.words, self.account = words, account


class Watchdog:
    """Knows what this rank is doing and since when, and adds that time to `seconds`."""

    def __init__(self, timeout_s: float, seconds: dict[str, float]) -> None:
        self._timeout_s, self.seconds = timeout_s, seconds
        self._group = Group()
        self._board: Board | None = None
        self._phase, self._idle_s, self._bounded = Phase.STARTING, 0.0, False
        self._since = time.perf_counter()
        self._watched = threading.get_ident()
        self._done = threading.Event()

    def watch(self, group: Group) -> None:
        if group.size > 1 and self._board is None:
            self._group, self._board = group, Board.of_default_group()

    def phase(self, phase: Phase, bounded: bool = True) -> None:
        """Note progress. A phase that is not `bounded` may take any time in a single process."""
        now = time.perf_counter()
        self.seconds[self._phase.account] += now - self._since
        self._phase, self._bounded = phase, bounded
        self._since, self._idle_s = now, 0.0

    def beat(self) -> None:
        """Note progress within a phase."""
        self._idle_s = 0.0

    def __enter__(self) -> "Watchdog":
        self._thread = threading.Thread(target=self._run, name="tpuloop-watchdog", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._done.set()
        self._thread.join()
        if self._board is None:
            return
        faulthandler.cancel_dump_traceback_later()
        if error is not None and not isinstance(error, Interrupted | GeneratorExit):
            status, text = describe(error)
            if _LOST_PEER.search(text):  # another rank failed first: give it time to post why
                time.sleep(_GRACE_S)
                self._fail(1, f"rank {self._group.rank} lost contact with another rank: {error}")
            self._fail(status, f"rank {self._group.rank}: {text}")

    def _run(self) -> None:
        # Counting polls, not reading a clock: a suspended process has not stalled.
        while not self._done.wait(_POLL_S):
            self._idle_s += _POLL_S
            stalled = self._idle_s > self._timeout_s
            if self._board is not None:
                self._poll(self._board, stalled)
            elif stalled and self._bounded and not interactive():
                self._fail_stalled([self._whereabouts()])

    def _poll(self, board: Board, stalled: bool) -> None:
        # Native code that keeps the GIL stops this thread too. faulthandler does not need it.
        backstop_s = self._timeout_s + 4 * _GRACE_S
        faulthandler.dump_traceback_later(backstop_s, exit=True, file=2)
        try:
            if failure := board.read(FAILURE):
                self._fail(*failure)
            leads = stalled and board.post("stall", "")
            if leads or board.read("stall") is not None:
                board.post(f"where/{self._group.rank}", self._whereabouts())
            if leads:
                self._fail_stalled(self._everyones_whereabouts(board))
        except RuntimeError as error:
            if not self._done.wait(_GRACE_S):  # at a normal end, the board's host may leave first
                self._board = None
                self._fail(1, f"rank {self._group.rank} lost its launcher's host: {error}")

    def _everyones_whereabouts(self, board: Board) -> list[str]:
        deadline = time.monotonic() + _GRACE_S
        while True:
            answers = [board.read(f"where/{rank}") for rank in range(self._group.size)]
            if all(answers) or time.monotonic() > deadline:
                silent = "did not answer: it is suspended, or native code holds its GIL\n"
                return [answer or f"rank {rank} {silent}" for rank, answer in enumerate(answers)]
            time.sleep(_POLL_S)

    def _whereabouts(self) -> str:
        frame = sys._current_frames().get(self._watched)
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        return f"rank {self._group.rank}, {self._phase.words}, for {self._idle_s:.0f} s:\n{stack}"

    def _fail_stalled(self, whereabouts: list[str]) -> NoReturn:
        headline = (
            f"the run stalled for more than parallel.timeout_s ({self._timeout_s:g} s). "
            "If this wait is expected, raise it.\n"
        )
        self._fail(1, "\n".join([headline, *whereabouts]).rstrip())

    def _fail(self, status: int, text: str) -> NoReturn:
        first = True
        if self._board is not None:
            with contextlib.suppress(RuntimeError):
                first = self._board.post(FAILURE, (status, text))
                status, text = self._board.read(FAILURE) or (status, text)
        if first and not supervised():  # a supervisor reads the board, and raises it there
            print(f"error: {text}", file=sys.stderr, flush=True)
        elif not first:
            time.sleep(2 * _POLL_S)  # or torchrun might kill the first before it has spoken
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)  # a normal exit can wait for ever on a stuck collective
