"""Whether a loop over `steps()` that is left early may save the step at which it was left.

The other ranks may never come, so the ranks meet on the SharedStore, where a wait can end.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from tpuloop import values
from tpuloop.backends.base import local_values
from tpuloop.checkpoint.manifest import Header
from tpuloop.distributed.group import Group, SharedStore
from tpuloop.errors import describe
from tpuloop.process import flush, interactive, warn, write_line
from tpuloop.state import Cursor, State

_WAIT_S = 30  # for ranks that have neither left nor gone on


class EarlyExit:
    """`launch` is a text that all ranks of this launch have, and no other launch."""

    def __init__(self, state: State, group: Group, launch: str) -> None:
        self._state, self._group, self._launch = state, group, launch
        self._store = SharedStore.of_default_group() if group.size > 1 else None
        self._went_on = 0  # how often this rank has

    def before_body(self) -> None:
        self._fingerprint, self._where = _Fingerprint(self._state), _where()

    def after_body(self) -> None:
        self._went_on += 1
        if self._store:
            self._store.add(f"{self._launch}/went on", 1)

    def may_save(self, saved: Header | None) -> bool:
        """If not, it says why. `saved` is the last checkpoint's."""
        speaks = self._group.rank == 0
        if self._where[0] != os.getpid():  # a forked child has only a copy of the run
            return False
        if _Exit.has_begun or self._where != _where():
            why = "its generator was kept, and never closed"
        elif not self._all_leave():
            why, speaks = f"rank {self._group.rank} has left it, and not all others have", True
        elif self._group.all_max([self._fingerprint.differs(_Fingerprint(self._state))])[0]:
            why = "its body has changed the state"
        else:
            return True
        last = "No step is saved." if saved is None else f"The last saved step is {saved.step}."
        if speaks:
            warn(
                f"the loop over steps() ends without saving step {self._state.step}: {why}. {last}"
            )
        return False

    def _all_leave(self) -> bool:
        if (store := self._store) is None:
            return True
        size, left = self._group.size, f"{self._launch}/left at {self._state.step}"
        with contextlib.suppress(dist.DistError):  # the SharedStore may have gone with another rank
            count, deadline = store.add(left, 1), time.monotonic() + _WAIT_S
            while count < size and time.monotonic() < deadline:
                if store.add(f"{self._launch}/went on", 0) > size * self._went_on:
                    break
                time.sleep(0.02)
                count = store.add(left, 0)
            store.post(f"{left}/all", count == size)  # the first answer holds for every rank
            while (answer := store.read(f"{left}/all")) is None:
                time.sleep(0.02)
            return bool(answer)
        return False


@contextlib.contextmanager
def reporting_errors(is_dropped: Callable[[], bool]) -> Iterator[None]:
    """Python ignores what a dropped generator raises. So say it, and set the exit status."""
    try:
        yield
    except Exception as error:
        if not is_dropped():
            raise
        status, text = describe(error)
        write_line(f"error: {text}", sys.stderr)
        if not interactive():
            _Exit.status = status


def close_at_exit(live: Callable[[], Any]) -> None:
    """Python would close a steps() that was left half way only once its threads are gone."""
    _Exit.generators.append(live)
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)  # the last to be registered runs first


class _Exit:
    generators: ClassVar[list[Callable[[], Any]]] = []
    has_begun, status = False, 0


def _at_exit() -> None:
    _Exit.has_begun = True
    for generator in filter(None, [live() for live in reversed(_Exit.generators)]):
        with reporting_errors(lambda: True):
            if not generator.gi_running:
                generator.close()
    if _Exit.status:  # an exit handler has no other way to set it
        atexit.unregister(_at_exit)
        atexit._run_exitfuncs()
        flush()
        os._exit(_Exit.status)


def _where() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


class _Fingerprint:
    """Tells whether the state has changed. Making one is quick, and waits for no device."""

    @torch.no_grad()
    def __init__(self, state: State) -> None:
        tables = [t for each in state.submodules for t in (each._parameters, each._buffers) if t]
        tensors = [each for table in tables for each in table.values() if each is not None]
        groups = [group for each in state.optimizers.values() for group in each.param_groups]
        self._objects = [*tensors, *(value for group in groups for value in group.values())]
        self._values: list[Any] = [
            (state.step, state.samples, getattr(state.scheduler, "last_epoch", None)),
            [each.training for each in state.submodules],
            [(each.is_inference() or each._version, each.requires_grad) for each in tensors],
        ]
        for obj in state.tracked.values():
            if not isinstance(obj, nn.Module | Optimizer | Cursor):
                self._values.append(values.digest(obj.state_dict()))
        # A change through `.data` raises no version. On a TPU, measuring would slow each step.
        local = [local_values(t) for t in tensors if t.is_cpu or t.is_cuda]
        dense = [each for each in local if each.is_floating_point() and not each.is_sparse]
        self._norms = torch._foreach_norm(dense) if dense else ()

    def differs(self, other: "_Fingerprint") -> bool:
        def facts(mark: _Fingerprint) -> list[Any]:
            return [
                list(map(id, mark._objects)),
                mark._values,
                [repr(n.item()) for n in mark._norms],
            ]

        return facts(self) != facts(other)
