"""What XLA has done so far, from torch_xla's own metrics."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch_xla.debug.metrics as metrics

# The methods by which a tensor's values come to the host.
READING_METHODS = {"item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"}
READING_METHODS |= {"__index__", "__format__", "__repr__"}

_HOST_READ = "aten::_local_scalar_dense"  # .item()
_excused = 0


class Counts(NamedTuple):
    compile_s: float
    reads: int
    syncs: int
    on_host: dict[str, int]  # operations that XLA lacks

    def fallbacks_since(self, before: "Counts") -> list[str]:
        return [name for name, count in self.on_host.items() if count > before.on_host.get(name, 0)]


def compiles() -> int:
    return metrics.counter_value("UncachedCompile") or 0


def activity() -> int:
    """Any operation makes a tensor, or changes one in place, or copies into one."""
    names = "CreateXlaTensor", "xla::_propagate_xla_data", "xla::_copy_from"
    return sum([metrics.counter_value(name) or 0 for name in names])


def read() -> Counts:
    names = metrics.counter_names()
    on_host = {name: metrics.counter_value(name) for name in names if name.startswith("aten::")}
    _, nanoseconds, *_ = metrics.metric_data("CompileTime") or (0, 0)
    reads = _transfers() + on_host.pop(_HOST_READ, 0)
    return Counts(nanoseconds / 1e9, reads, metrics.counter_value("MarkStep") or 0, on_host)


@contextlib.contextmanager
def our_own_reads() -> Iterator[None]:
    """Transfers in here are tpuloop's, and no fault of the user's step."""
    global _excused
    before = _transfers()
    yield
    _excused += _transfers() - before


def _transfers() -> int:
    count, *_ = metrics.metric_data("TransferFromDeviceTime") or (0,)
    return count - _excused
