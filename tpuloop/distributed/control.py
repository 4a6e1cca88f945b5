"""Any rank may ask for a save or a stop, and so may a signal or a clock. All ranks agree on it."""

import ctypes
import math
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from tpuloop.distributed.cluster import is_supervised
from tpuloop.distributed.group import Group
from tpuloop.errors import Interrupted
from tpuloop.process import STOP_SIGNALS, WARNING_SIGNALS, flush, interactive, interject

_TORCHRUN = (
    " torchrun kills its ranks 30 s after a signal, by default. If the save takes longer, the"
    " next launch goes on from the checkpoint before it."
)
# `signal.getsignal` misses a handler that native code has set, as faulthandler does.
_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)


class Signals:
    """While entered, notes signals in `received`. Afterwards the earlier handlers are back.

    A second Ctrl-C exits at once. Only the main thread can take signals over. With `forward`,
    SIGUSR1 and SIGUSR2 go there in place of being noted.
    """

    def __init__(self, announce: bool = True, forward: Callable[[int], None] | None = None) -> None:
        self.received, self._forward = 0, forward
        self._announce, self._interrupts = announce, 0
        self._before: dict[int, Any] = {}
        self._wakeup: tuple[int, int] | None = None  # our pipe, and the descriptor it replaced
        self._left = False

    def __enter__(self) -> "Signals":
        if on_main_thread():
            for number in filter(_may_take, STOP_SIGNALS):
                handler = (
                    self._pass_on if self._forward and number in WARNING_SIGNALS else self._note
                )
                self._before[number] = signal.signal(number, handler)
            _entered.append(self)
            # A supervised rank hears each Ctrl-C twice, so it leaves the counting to its parent.
            if not is_supervised() and not interactive():
                self._listen()
        return self

    def __exit__(self, *_: object) -> None:
        self._left = True
        # Two steps() may end in either order, but handlers must go back in the reverse of theirs.
        while on_main_thread() and _entered and _entered[-1]._left:
            _entered.pop()._put_back()

    def _put_back(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._wakeup:
            signal.set_wakeup_fd(self._wakeup[1])
            os.close(self._wakeup[0])

    def _pass_on(self, number: int, _frame: object) -> None:
        assert self._forward is not None
        self._forward(number)

    def _note(self, number: int, _frame: object) -> None:
        if self._left:  # on another thread, which could not put the handlers back
            self.__exit__()
            if signal.getsignal(number) != self._note:
                signal.raise_signal(number)
            return
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1 and interactive():
            raise KeyboardInterrupt
        self.received = self.received or number
        if self._announce:
            self._announce = False
            advice = _TORCHRUN if "TORCHELASTIC_RUN_ID" in os.environ else ""
            advice = " Press Ctrl-C again to exit at once." if number == signal.SIGINT else advice
            interject(f"\n{signal.Signals(number).name}: saving, then stopping.{advice}")

    def _listen(self) -> None:
        """Python's handlers wait for the main thread, which may be minutes into a compile."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._wakeup = writer, signal.set_wakeup_fd(writer)

        def listen() -> None:
            interrupts = 0
            while numbers := os.read(reader, 64):
                for number in numbers:
                    if signal.getsignal(number) == self._note:
                        self.received = self.received or number
                interrupts += numbers.count(signal.SIGINT)
                if interrupts > 1:
                    os._exit(128 + signal.SIGINT)
            os.close(reader)

        threading.Thread(target=listen, name="tpuloop-signals", daemon=True).start()


_entered: list[Signals] = []


def _may_take(number: int) -> bool:
    handler = signal.getsignal(number)
    if number in WARNING_SIGNALS:  # a job may have its own use for them
        return not _native_handler(number) or getattr(handler, "__module__", "") == __name__
    return not (number == signal.SIGHUP and handler == signal.SIG_IGN)  # as under nohup


def pending_signal() -> int:
    """The signal that a loop in this process has had, and has not yet stopped for. Or else 0."""
    return max((each.received for each in _entered[:] if not each._left), default=0)


def stopped_by(number: int) -> BaseException:
    """What `fit()` raises after a signal. At a prompt, Ctrl-C should not end Python."""
    return KeyboardInterrupt() if number == signal.SIGINT and interactive() else Interrupted(number)


def obey_as_first_process() -> None:
    """Linux drops a signal that a container's first process has no handler for."""
    if os.getpid() == 1 and on_main_thread():
        for number in STOP_SIGNALS:
            if not _native_handler(number):
                signal.signal(number, lambda number, _: os._exit(128 + number))


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forget_in_child() -> None:
    """A forked child is no part of the loop, and must not shrug SIGTERM off."""
    while _entered:
        _entered.pop()._put_back()


os.register_at_fork(after_in_child=_forget_in_child)


class Requests(NamedTuple):
    save: bool = False
    stop: bool = False
    finish: bool = False  # stop, and train nothing when launched again


class Control(Signals):
    """While it is entered, the stop signals are requests to stop."""

    def __init__(
        self,
        group: Group,
        save_minutes: float | None,
        stop_minutes: float | None,
        clock: Callable[[], float],
    ) -> None:
        super().__init__(announce=group.rank == 0 and not is_supervised())
        self._group, self._clock = group, clock
        self._save_interval = 60 * (save_minutes or math.inf)
        self._stop_time = clock() + 60 * (stop_minutes or math.inf)
        self._save = self._stop = self._finish = self._has_asked = False
        self.signal = 0  # the signal that all ranks know of
        self.is_out_of_time = False  # whether the clock has stopped a run that had not asked to
        self.restart_save_timer()

    def __exit__(self, kind: object = None, *_: object) -> None:
        super().__exit__()
        self.signal = self.heard()  # it may have come after the last agreement
        if self.signal and kind is GeneratorExit:
            # The caller has left steps(), and Python drops what a discarded generator raises.
            handler = signal.getsignal(self.signal)
            if not callable(handler) or (
                handler is signal.default_int_handler and not interactive()
            ):
                flush()
                os._exit(128 + self.signal)
            signal.raise_signal(self.signal)

    def request_save(self) -> None:
        self._save = True

    def request_stop(self, finished: bool = False) -> None:
        self._stop = True
        self._finish |= bool(finished)

    def restart_save_timer(self) -> None:
        self._save_time = self._clock() + self._save_interval

    def agree(self) -> Requests:
        """Take every rank's requests, and clear them. A timer on any one rank counts for all."""
        now = self._clock()
        own = [self._save or now > self._save_time, self._stop, now > self._stop_time, self._finish]
        save, stop, late, finish, self.signal = self._group.all_max([*own, self.received])
        self._has_asked |= bool(stop)
        self.is_out_of_time = bool(late) and not self._has_asked
        self._save = self._stop = self._finish = False
        return Requests(bool(save), bool(stop or late or self.signal), bool(finish))

    def interrupted(self) -> bool:
        """Whether any rank has had a signal. Other requests wait for `agree`."""
        (self.signal,) = self._group.all_max([self.received])
        return self.signal != 0

    def heard(self) -> int:
        """The signal that this rank knows of, without asking the others."""
        return self.signal or self.received
