"""Nothing hangs: when a rank raises, dies or stalls, all ranks end, and one of them says why."""

import contextlib
import enum
import faulthandler
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

from tpuloop.distributed import output, rendezvous, signals
from tpuloop.distributed.group import FAILURE, Board, Group
from tpuloop.distributed.supervisor import supervised
from tpuloop.errors import Interrupted, describe
from tpuloop.process import STREAM_ERRORS, interactive

_POLL_S = 0.25
_GRACE_S = 3.0  # for other ranks to be heard
_JOIN_S = 30.0  # the least that ranks get to meet, since each must import torch first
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


class Overdue(BaseException):
    """Raised inside an `optional` call. It is no Exception, which a retry loop would catch."""


class Watchdog:
    """Knows what this rank is doing and since when, and adds that time to `seconds`.

    While it is entered, it times that, and guards the process's output. It can be entered again.
    """

    def __init__(self, timeout_s: float, seconds: dict[str, float]) -> None:
        self._timeout_s, self.seconds = timeout_s, seconds
        self._group = Group()
        self._board: Board | None = None
        self._phase, self._idle_s, self._bounded = Phase.STARTING, 0.0, False
        self._since = time.perf_counter()
        self._signalled_s = 0.0  # the time in this phase since a stop signal
        self._excuses = 0  # the count on the board, when this rank last looked
        self._is_excused = False
        self._optional_s: float | None = None  # the time that an optional call has left
        self._delays_save = False
        self._unread: list[int] = []
        self._unread_s = 0.0
        self.output_is_stuck = False  # for timeout_s, so the run should save and stop
        self._outer: list[tuple[Phase, bool]] = []  # the phase at each entry

    def watch(self, group: Group) -> None:
        if group.size > 1 and self._board is None:
            self._group, self._board = group, Board.of_default_group()

    def phase(self, phase: Phase, bounded: bool = True) -> None:
        """Note progress. A phase that is not `bounded` may take any time in a single process."""
        now = time.perf_counter()
        self.seconds[self._phase.account] += now - self._since
        self._phase, self._bounded = phase, bounded
        self._since, self._idle_s, self._signalled_s = now, 0.0, 0.0

    def beat(self) -> None:
        """Note progress within a phase."""
        self._idle_s = 0.0

    def excuse(self) -> None:
        """Note progress for which all ranks may be waiting. Any thread may call it."""
        self._is_excused = True

    @contextlib.contextmanager
    def optional(self, delays_save: bool) -> Iterator[None]:
        """Goes around a call that the run can do without. If it stalls, Overdue is raised in it.

        A signal does that, as it also ends a wait for a socket or a lock. If the call
        `delays_save`, it gets only a few more seconds once the run has been told to stop.
        """
        if not signals.on_main_thread():
            yield
            return

        def interrupt(*_: object) -> None:
            if self._optional_s is not None and self._optional_s <= 0:
                self._optional_s = None
                raise Overdue

        before = signal.signal(signal.SIGURG, interrupt)  # which is ignored, should it come late
        self._optional_s, self._delays_save = self._timeout_s, delays_save
        try:
            yield
        finally:
            self._optional_s = None
            signal.signal(signal.SIGURG, before or signal.SIG_DFL)

    def __enter__(self) -> "Watchdog":
        self._outer.append((self._phase, self._bounded))
        if len(self._outer) == 1:
            signals.obey_as_first_process()
            self._guard = contextlib.ExitStack()
            self._guard.enter_context(output.guarded())
            self._watched, self._idle_s = threading.get_ident(), 0.0
            self._since = time.perf_counter()
            self._done = threading.Event()
            self._thread = threading.Thread(target=self._run, name="tpuloop-watchdog", daemon=True)
            self._thread.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        outer = self._outer.pop()
        if self._outer:  # the code around this one goes on, and is timed as it was
            self.phase(*outer)
        else:
            with self._guard:
                self._stop(error)

    def _stop(self, error: BaseException | None) -> None:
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
            self._time_output()
            excused, self._is_excused = self._is_excused, False
            if excused:  # a save that moves is worth the wait after a signal too
                self._signalled_s = 0.0
            excused |= self._time_optional_call() or self._is_building()
            if self._board is not None:
                self._poll(self._board, excused)
            else:
                self._poll_alone(excused)

    def _time_output(self) -> None:
        before, self._unread = self._unread, output.unread()
        self._unread_s = self._unread_s + _POLL_S if before and before == self._unread else 0.0
        self.output_is_stuck |= self._unread_s > self._timeout_s and not interactive()

    def _time_optional_call(self) -> bool:
        """Whether one is under way, and had time left."""
        left = self._optional_s
        if left is None or left <= 0:
            return False
        if self._delays_save and signals.pending():
            left = min(left, _GRACE_S)
        self._optional_s = left - _POLL_S
        if left <= _POLL_S:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        return True

    def _is_building(self) -> bool:
        return self._phase is Phase.BUILDING and not self._waits_for_ranks()

    def _waits_for_ranks(self) -> bool:
        """By the stack, since a hook may wait at a barrier of its own."""
        frame = sys._current_frames().get(self._watched)
        module = frame.f_globals.get("__name__", "") if frame else ""
        return bool(module.startswith(("torch.distributed", rendezvous.__name__)))

    def _poll_alone(self, excused: bool) -> None:
        """For a single process, or a rank that has not met the others yet."""
        if excused:
            self.beat()
        number = signals.pending()
        if number and not (number == signal.SIGINT and interactive()):
            self._signalled_s += _POLL_S
        if self._bounded and self._idle_s > self._timeout_s and not interactive():
            self._fail_stalled([self._whereabouts()])
        if self._signalled_s > self._timeout_s + _GRACE_S:  # even where nothing else is timed
            self._fail_stalled([self._whereabouts()])
        joining = self._phase is Phase.STARTING and self._waits_for_ranks()
        if joining and self._idle_s > max(self._timeout_s, _JOIN_S):
            self._fail(
                1,
                f"the other ranks did not all join within {self._idle_s:.0f} s. Check that each "
                "was started, with the same address and port, or raise parallel.timeout_s.",
            )

    def _poll(self, board: Board, excused: bool) -> None:
        # Native code that keeps the GIL stops this thread too. faulthandler does not need it.
        backstop_s = self._timeout_s + 4 * _GRACE_S
        faulthandler.dump_traceback_later(backstop_s, exit=True, file=2)
        try:
            if failure := board.read(FAILURE):
                self._fail(*failure)
            excuses = board.add("excuses", int(excused))
            if excuses != self._excuses:  # some rank is rightly busy, so all may wait for it
                self._excuses = excuses
                self.beat()
            leads = self._idle_s > self._timeout_s and board.post("stall", "")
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
        if number := signals.pending():
            name = signal.Signals(number).name
            headline += f"It has had {name}, but did not get to save and stop.\n"
        self._fail(1, "\n".join([headline, *whereabouts]).rstrip())

    def _fail(self, status: int, text: str) -> NoReturn:
        first = True
        if self._board is not None:
            with contextlib.suppress(RuntimeError):
                first = self._board.post(FAILURE, (status, text))
                status, text = self._board.read(FAILURE) or (status, text)
        if not first:
            time.sleep(2 * _POLL_S)  # or torchrun might kill the first before it has spoken
        relayed = supervised() and self._board is not None  # a supervisor raises what is posted

        def last_words() -> None:
            if first and not relayed:
                with contextlib.suppress(*STREAM_ERRORS):
                    print(f"error: {text}", file=sys.stderr, flush=True)
            output.drain()

        # In a thread, because the stalled one may hold a stream's lock.
        speaker = threading.Thread(target=last_words, daemon=True)
        speaker.start()
        speaker.join(_GRACE_S)
        if first and self._board is not None and not relayed:
            time.sleep(2 * _POLL_S)  # this process may host the board, which the others must read
        os._exit(status)  # a normal exit can wait for ever on a stuck collective
