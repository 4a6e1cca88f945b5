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
from collections.abc import Callable
from typing import NoReturn

from tpuloop.distributed.cluster import is_supervised
from tpuloop.distributed.control import obey_as_first_process, pending_signal
from tpuloop.distributed.group import FAILURE, Group, SharedStore
from tpuloop.errors import RUN_AGAIN, Interrupted, describe
from tpuloop.process import flush, guarded_output, interactive, interject

_POLL_S = 0.25
_GRACE_S = 3.0  # for other ranks to be heard
_JOIN_S = 30.0  # the least that ranks get to meet, since each must import torch first
_MOST_STALLS = 3  # in a row, after which the cause is taken to be the job's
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
    """Knows what this rank is doing and since when, and adds that time to `seconds`.

    While it is entered, it times that, and guards the process's output. It can be entered again.
    """

    def __init__(self, timeout_s: float, seconds: dict[str, float]) -> None:
        self._timeout_s, self.seconds = timeout_s, seconds
        self._group = Group()
        self._store: SharedStore | None = None
        self._phase, self._idle_s, self._bounded = Phase.STARTING, 0.0, False
        self._since = time.perf_counter()
        self._signalled_s = 0.0  # the time in this phase since a stop signal
        self._beats = 0  # the count on the store, when this rank last looked
        self._has_beat_all = False
        self.count_stall: Callable[[], int] = int  # records one, and gives their number in a row
        self._outer: list[tuple[Phase, bool]] = []  # the phase at each entry

    @property
    def doing(self) -> Phase:
        return self._phase

    def watch(self, group: Group) -> None:
        if group.size > 1 and self._store is None:
            self._group, self._store = group, SharedStore.of_default_group()

    def phase(self, phase: Phase, bounded: bool = True) -> None:
        """Note progress. A phase that is not `bounded` may take any time in a single process."""
        now = time.perf_counter()
        self.seconds[self._phase.account] += now - self._since
        self._phase, self._bounded = phase, bounded
        self._since, self._idle_s, self._signalled_s = now, 0.0, 0.0

    def beat(self) -> None:
        """Note progress within a phase."""
        self._idle_s = 0.0

    def beat_all(self) -> None:
        """Note progress for which all ranks may be waiting. Any thread may call it."""
        self._has_beat_all = True

    def __enter__(self) -> "Watchdog":
        self._outer.append((self._phase, self._bounded))
        if len(self._outer) == 1:
            obey_as_first_process()
            self._guard = contextlib.ExitStack()
            self._guard.enter_context(guarded_output())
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
        if self._store is None:
            return
        faulthandler.cancel_dump_traceback_later()
        if error is not None and not isinstance(error, Interrupted | GeneratorExit):
            status, text = describe(error)
            if _LOST_PEER.search(text):  # another rank failed first: give it time to post why
                time.sleep(_GRACE_S)
                lost = f"rank {self._group.rank} lost contact with another rank"
                self._fail(RUN_AGAIN, f"{lost}: {error}")
            self._fail(status, f"rank {self._group.rank}: {text}")

    def _run(self) -> None:
        # Counting polls, not reading a clock: a suspended process has not stalled.
        while not self._done.wait(_POLL_S):
            self._idle_s += _POLL_S
            is_alive, self._has_beat_all = self._has_beat_all, False
            if is_alive:  # a save that moves is worth the wait after a signal too
                self._signalled_s = 0.0
            is_alive |= self._phase is Phase.BUILDING and not self._waits_for_ranks()
            if self._store is not None:
                self._poll(self._store, is_alive)
            else:
                self._poll_alone(is_alive)

    def _waits_for_ranks(self) -> bool:
        """By the stack, since a hook may wait at a barrier of its own."""
        frame = sys._current_frames().get(self._watched)
        module = frame.f_globals.get("__name__", "") if frame else ""
        return bool(module.startswith(("torch.distributed", Group.__module__)))

    def _poll_alone(self, is_alive: bool) -> None:
        """For a single process, or a rank that has not met the others yet."""
        if is_alive:
            self.beat()
        number = pending_signal()
        if number and not (number == signal.SIGINT and interactive()):
            self._signalled_s += _POLL_S
        is_late = self._bounded and self._idle_s > self._timeout_s and not interactive()
        if is_late or self._signalled_s > self._timeout_s + _GRACE_S:  # which holds in any phase
            self._fail_stalled([self._stack()])
        joining = self._phase is Phase.STARTING and self._waits_for_ranks()
        if joining and self._idle_s > max(self._timeout_s, _JOIN_S):
            self._fail(
                RUN_AGAIN,
                f"the other ranks did not all join within {self._idle_s:.0f} s. Check that each "
                "was started, with the same address and port, or raise parallel.timeout_s.",
            )

    def _poll(self, store: SharedStore, is_alive: bool) -> None:
        # Native code that keeps the GIL stops this thread too. faulthandler does not need it.
        backstop_s = self._timeout_s + 4 * _GRACE_S
        faulthandler.dump_traceback_later(backstop_s, exit=True, file=2)
        try:
            if failure := store.read(FAILURE):
                self._fail(*failure)
            beats = store.add("beats", int(is_alive))
            if beats != self._beats:  # some rank is rightly busy, so all may wait for it
                self._beats = beats
                self.beat()
            leads = self._idle_s > self._timeout_s and store.post("stall", "")
            if leads or store.read("stall") is not None:
                store.post(f"where/{self._group.rank}", self._stack())
            if leads:
                self._fail_stalled(self._all_stacks(store))
        except RuntimeError as error:
            if not self._done.wait(_GRACE_S):  # at a normal end, the store's host may leave first
                self._store = None
                self._fail(RUN_AGAIN, f"rank {self._group.rank} lost its launcher's host: {error}")

    def _all_stacks(self, store: SharedStore) -> list[str]:
        deadline = time.monotonic() + _GRACE_S
        while True:
            answers = [store.read(f"where/{rank}") for rank in range(self._group.size)]
            if all(answers) or time.monotonic() > deadline:
                silent = "did not answer: it is suspended, or native code holds its GIL\n"
                return [answer or f"rank {rank} {silent}" for rank, answer in enumerate(answers)]
            time.sleep(_POLL_S)

    def _stack(self) -> str:
        frame = sys._current_frames().get(self._watched)
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        return f"rank {self._group.rank}, {self._phase.words}, for {self._idle_s:.0f} s:\n{stack}"

    def _fail_stalled(self, stacks: list[str]) -> NoReturn:
        headline = (
            f"the run stalled for more than parallel.timeout_s ({self._timeout_s:g} s). "
            "If this wait is expected, raise it.\n"
        )
        status, counts = RUN_AGAIN, [0]
        # In a thread, because the run folder may be what has stalled.
        counter = threading.Thread(target=lambda: counts.append(self.count_stall()), daemon=True)
        counter.start()
        counter.join(_GRACE_S)
        if number := pending_signal():
            status, name = 128 + number, signal.Signals(number).name
            headline += f"It has had {name}, but did not get to save and stop.\n"
        elif counts[-1] >= _MOST_STALLS:
            status = 1
            headline += f"That makes {counts[-1]} stalls with no new checkpoint, so it exits 1.\n"
        self._fail(status, "\n".join([headline, *stacks]).rstrip())

    def _fail(self, status: int, text: str) -> NoReturn:
        first = True
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                first = self._store.post(FAILURE, (status, text))
                status, text = self._store.read(FAILURE) or (status, text)
        if not first:
            time.sleep(2 * _POLL_S)  # or torchrun might kill the first before it has spoken
        relayed = is_supervised() and self._store is not None  # a supervisor raises what is posted

        def report() -> None:
            if first and not relayed:
                interject(f"error: {text}")
            flush()

        # In a thread, because output may be blocked, or the stalled thread may hold its lock.
        speaker = threading.Thread(target=report, daemon=True)
        speaker.start()
        speaker.join(_GRACE_S)
        if first and self._store is not None and not relayed:
            time.sleep(2 * _POLL_S)  # this process may host the store, which the others must read
        os._exit(status)  # a normal exit can wait for ever on a stuck collective
