"""Turn a stop signal into a request to save and stop. A second Ctrl-C does not wait."""

import os
import signal
import threading
from typing import Any

from tpuloop.distributed import output
from tpuloop.errors import Interrupted
from tpuloop.process import STOP_SIGNALS, interactive

_TORCHRUN = (
    " torchrun kills its ranks 30 s after a signal, by default. If the save takes longer, the"
    " next launch goes on from the checkpoint before it."
)


class Signals:
    """While entered, notes signals in `received`. Afterwards the earlier handlers are back.

    A `supervised` rank hears one Ctrl-C twice, from the terminal and from its launcher, so it
    leaves the counting to the launcher. Only the main thread can take signals over.
    """

    def __init__(self, announce: bool = True, supervised: bool = False) -> None:
        self.received = 0
        self._announce, self._supervised = announce, supervised
        self._interrupts = 0
        self._before: dict[int, Any] = {}
        self._wakeup: tuple[int, int] | None = None  # our pipe, and the descriptor it replaced
        self._left = False

    def __enter__(self) -> "Signals":
        if on_main_thread():
            self._before = {number: signal.signal(number, self._note) for number in _heeded()}
            _entered.append(self)
            if not self._supervised and not interactive():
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
            again = " Press Ctrl-C again to exit at once." if number == signal.SIGINT else ""
            advice = _TORCHRUN if number != signal.SIGINT and _under_torchrun() else again
            output.interject(f"\n{signal.Signals(number).name}: saving, then stopping.{advice}")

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


def pending() -> int:
    """The signal that a loop in this process has had, and has not yet stopped for. Or else 0."""
    return max((each.received for each in _entered[:] if not each._left), default=0)


def stopped_by(number: int) -> BaseException:
    """What `fit()` raises after a signal. At a prompt, Ctrl-C should not end Python."""
    return KeyboardInterrupt() if number == signal.SIGINT and interactive() else Interrupted(number)


def obey_as_first_process() -> None:
    """Linux drops a signal that a container's first process has no handler for."""
    if os.getpid() == 1 and on_main_thread():
        for number in STOP_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: os._exit(128 + number))


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _heeded() -> list[signal.Signals]:
    """nohup ignores SIGHUP, so that the run outlives its terminal."""
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (nohup and number == signal.SIGHUP)]


def _forget_in_child() -> None:
    """A forked child is no part of the loop, and must not shrug SIGTERM off."""
    while _entered:
        _entered.pop()._put_back()


os.register_at_fork(after_in_child=_forget_in_child)
