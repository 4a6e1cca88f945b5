"""Any rank may ask for a save or a stop. All ranks learn of it at the same step."""

from typing import NamedTuple

from tpuloop.runtime.ranks import Ranks
from tpuloop.runtime.signals import Signals


class Decision(NamedTuple):
    save: bool
    stop: bool
    finish: bool


class Requests:
    def __init__(self, ranks: Ranks, signals: Signals) -> None:
        self._ranks, self._signals = ranks, signals
        self.save = self.stop = self.finish = False
        self.signal = 0  # one that all ranks know of

    def agree(self) -> Decision:
        """Take every rank's requests, and clear them."""
        mine: list[int] = [self.save, self.stop, self.finish, self._signals.received]
        save, stop, finish, self.signal = self._ranks.highest(mine)
        self.save = self.stop = self.finish = False
        return Decision(bool(save), bool(stop or self.signal), bool(finish))

    def interrupted(self) -> bool:
        """Whether any rank has had a signal. Other requests wait for `agree`."""
        (self.signal,) = self._ranks.highest([self._signals.received])
        return self.signal != 0
