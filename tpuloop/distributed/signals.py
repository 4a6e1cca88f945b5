"""Turn SIGTERM and Ctrl-C into a request to save and stop. A second Ctrl-C does not wait."""

import os
import signal
import threading
from typing import Any

from tpuloop.process import interactive

_STOPS = (signal.SIGINT, signal.SIGTERM)


class Signals:
    """While entered, notes signals in `received`. Afterwards the earlier handlers are back.

    A `supervised` rank hears one Ctrl-C twice, from the terminal and from its launcher, so it
    leaves the counting to the launcher.
    """

    def __init__(self, announce: bool = True, supervised: bool = False) -> None:
        self.received = 0
        self._announce, self._supervised = announce, supervised
        self._interrupts = 0
        self._before: dict[int, Any] = {}
        self._wakeup: tuple[int, int] | None = None  # our pipe, and the descriptor it replaced

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in _STOPS}
            _entered.append(self)
            if not self._supervised and not interactive():
                self._listen()
        return self

    def __exit__(self, *_: object) -> None:
        if self in _entered:
            _entered.remove(self)
            for number, handler in self._before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            if self._wakeup:
                signal.set_wakeup_fd(self._wakeup[1])
                os.close(self._wakeup[0])

    def _note(self, number: int, _frame: object) -> None:
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1 and interactive():
            raise KeyboardInterrupt
        if self._announce and not self.received:
            again = " Press Ctrl-C again to exit at once." if number == signal.SIGINT else ""
            message = f"\n{signal.Signals(number).name}: saving, then stopping.{again}\n"
            os.write(2, message.encode())  # not print(): this may have interrupted one
        self.received = self.received or number

    def _listen(self) -> None:
        """Python's handlers wait for the main thread, which may be minutes into a compile."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._wakeup = writer, signal.set_wakeup_fd(writer)

        def count() -> None:
            interrupts = 0
            while numbers := os.read(reader, 64):
                interrupts += numbers.count(signal.SIGINT)
                if interrupts > 1:
                    os._exit(128 + signal.SIGINT)
            os.close(reader)

        threading.Thread(target=count, name="tpuloop-signals", daemon=True).start()


_entered: list[Signals] = []


def _forget_in_child() -> None:
    """A forked child is no part of the loop, and must not shrug SIGTERM off."""
    for signals in reversed(_entered[:]):
        signals.__exit__()


os.register_at_fork(after_in_child=_forget_in_child)
