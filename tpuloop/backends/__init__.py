"""Everything that differs between machines. A back end is a device and a layout."""

from collections.abc import Callable, Generator

from torch import Tensor

from tpuloop.backends.device import Batches, Device
from tpuloop.backends.layout import Layout
from tpuloop.data.seeding import Purpose, seed_host
from tpuloop.distributed.group import Group


class Backend:
    """The `device` computes. The `layout` spreads the model and the batch over devices."""

    def __init__(self, layout: Layout, group: Group, seed: int) -> None:
        self.device: Device = layout.device
        self.layout, self.group, self.run_seed = layout, group, seed
        # Checkpoints record this. Equal descriptions compute bit-identical results.
        self.description = self.device.name + layout.description
        self._compile_seconds = self.device.compile_seconds()

    def to_device(self, batches: Batches, rows: int, ahead: bool) -> Generator[list[Tensor]]:
        """Move batches of `rows` samples. On XLA, MpDeviceLoader moves them `ahead` of the step."""
        return self.device.feed(batches, self.layout.input_sharding(rows), ahead)

    def seed(self, purpose: Purpose, *counters: int) -> None:
        """Seed the host's generators and the device's."""
        self.device.seed(seed_host(self.run_seed, purpose, *counters))

    def sync(self) -> None:
        """End a stretch of work. XLA runs what it has traced, and FSDP frees gathered weights."""
        self.layout.release()
        self.device.sync()

    def sync_after_user_code(self, tensors: Callable[[], list[Tensor]]) -> None:
        """`sync`, after code that may have done anything to the state's `tensors`."""
        self.layout.release()
        self.device.sync_after_user_code(tensors)

    def new_compile_seconds(self) -> float:
        """The time spent compiling since the last call."""
        before, self._compile_seconds = self._compile_seconds, self.device.compile_seconds()
        return self._compile_seconds - before
