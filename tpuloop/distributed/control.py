"""Any rank may ask for a save or a stop, and so may a signal or a clock. All ranks agree on it."""

import math
import os
import signal
from collections.abc import Callable
from typing import NamedTuple

from tpuloop.distributed import output
from tpuloop.distributed.group import Group
from tpuloop.distributed.signals import Signals, stopped_by
from tpuloop.distributed.supervisor import supervised
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.process import interactive


class Requests(NamedTuple):
    save: bool = False
    stop: bool = False
    finish: bool = False  # stop, and train nothing when launched again


class Control(Signals):
    """While it is entered, SIGTERM, SIGHUP and Ctrl-C are requests to stop."""

    def __init__(
        self,
        group: Group,
        watchdog: Watchdog,
        save_minutes: float | None,
        stop_minutes: float | None,
        clock: Callable[[], float],
    ) -> None:
        super().__init__(announce=group.rank == 0 and not supervised(), supervised=supervised())
        self._group, self._watchdog, self._clock = group, watchdog, clock
        self._save_interval = 60 * (save_minutes or math.inf)
        self._save_time = self._clock() + self._save_interval
        self._stop_time = self._clock() + 60 * (stop_minutes or math.inf)
        self._save = self._stop = self._finish = False
        self.signal = 0  # the signal that all ranks know of

    def __enter__(self) -> "Control":
        self.restart_save_timer()  # start-up does not count
        super().__enter__()
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        super().__exit__()
        self.signal = self.heard()  # it may have come after the last agreement
        if self.signal and kind is GeneratorExit:
            _pass_on(signal.Signals(self.signal))

    def request_save(self) -> None:
        self._save = True

    def request_stop(self, finished: bool) -> None:
        self._stop = True
        self._finish |= bool(finished)

    def restart_save_timer(self) -> None:
        self._save_time = self._clock() + self._save_interval

    def agree(self) -> Requests:
        """Take every rank's requests, and clear them. A timer on any one rank counts for all."""
        self._watchdog.phase(Phase.AGREEING)
        now = self._clock()
        save = self._save or now > self._save_time
        stop = self._stop or now > self._stop_time or self._watchdog.output_is_stuck
        agreed = self._group.all_max([save, stop, self._finish, self.received])
        self._save = self._stop = self._finish = False
        self.signal = agreed[3]
        return Requests(bool(agreed[0]), bool(agreed[1] or self.signal), bool(agreed[2]))

    def interrupted(self) -> bool:
        """Whether any rank has had a signal. Other requests wait for `agree`."""
        (self.signal,) = self._group.all_max([self.received])
        return self.signal != 0

    def heard(self) -> int:
        """The signal that this rank knows of, without asking the others."""
        return self.signal or self.received

    def exit_if_signalled(self) -> None:
        if self.signal:
            raise stopped_by(self.signal)


def _pass_on(number: signal.Signals) -> None:
    """The caller has left steps(). Python drops what a discarded generator raises, so exit here."""
    if callable(handler := signal.getsignal(number)) and (
        handler is not signal.default_int_handler or interactive()
    ):
        signal.raise_signal(number)
    else:
        output.drain()
        os._exit(128 + number)
