"""Save a run. Every rank joins in, at the same step."""

import contextlib
import functools
import math
import queue
from collections.abc import Callable, Iterator

from tpuloop import redact
from tpuloop.backends.base import Backend
from tpuloop.checkpoint import snapshot
from tpuloop.checkpoint.history import History
from tpuloop.checkpoint.manifest import METRICS, Header
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.retention import Retention
from tpuloop.checkpoint.run_folder import CONFIG, Lease
from tpuloop.checkpoint.snapshot import Item
from tpuloop.checkpoint.write import Save, Writer
from tpuloop.config.loader import dump_yaml
from tpuloop.config.schema import Config, settings
from tpuloop.distributed.group import host_group
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.errors import Error, some
from tpuloop.process import in_bytes, say, warn_once
from tpuloop.state import ATTRIBUTES, State
from tpuloop.training import entries
from tpuloop.training.attributes import Attributes
from tpuloop.training.structure import FrozenWeights, Structure

_NEXT_BATCH_S = 5  # the longest that a commit waits for the next batch's checksum
_USUAL_BYTES_PER_S = 200e6  # until a save has been timed


class Checkpointer:
    """Make it once the job is built, and before the restore. It can save after `begin`."""

    def __init__(
        self,
        config: Config,
        state: State,
        backend: Backend,
        watchdog: Watchdog,
        lease: Lease,
        attributes: Attributes,
    ) -> None:
        self._config, self._state, self._backend = config, state, backend
        self._watchdog, self._attributes, self._folder = watchdog, attributes, lease.folder
        retention = Retention(config.checkpoint.keep_last, config.checkpoint.keep_every_steps)
        self.writer = Writer(lease, host_group("writer"), retention, watchdog.beat_all)
        self.structure, self._frozen = Structure(state), FrozenWeights(state, backend)
        self.saved: Header | None = None  # of run_dir's newest checkpoint
        self.latest: str | None = None  # where the run's newest checkpoint is
        self._history, self._lease = History(), lease
        self.check_can_save()

    def begin(self, restored: Checkpoint | None, is_from_run_dir: bool) -> None:
        """After the restore, once the run folder is this launch's."""
        self._settings = settings(self._config)  # as they are now: a hook may change params
        self._origin = restored.manifest.lineage if restored else self._lease.token
        if self._backend.group.rank == 0:
            self._folder.storage.replace(CONFIG, dump_yaml(self._settings).encode())
        if withheld := redact.withheld_keys(self._settings):
            say(f"Withheld from all that the run writes: {some(withheld, 20)}")
        if restored is None:
            return
        self.latest, self.writer.write_s = restored.url, restored.manifest.write_s
        self.saved = restored.manifest if is_from_run_dir else None
        for account, seconds in restored.manifest.seconds.items():
            self._state.seconds[account] += seconds
        if self._backend.group.rank == 0:
            with restored.storage.watched(self._watchdog.beat_all):
                self._state.history[:] = self._history.restore(restored, is_from_run_dir)

    def save(
        self,
        next_batch: Callable[[], dict[str, str]],
        on_commit: Callable[[], None],
        signal: Callable[[], int],
    ) -> None:
        """Copy the state to host memory. A thread writes it while training goes on."""
        state, backend = self._state, self._backend
        self._watchdog.phase(Phase.WRITING)
        self.writer.wait(unless=signal)
        if is_behind := self.writer.is_busy():
            self._say_how_long("The save in flight and one more", self.writer.size, saves=2)
        self.wait()  # for the last save, whose memory this one reuses
        self._watchdog.phase(Phase.COPYING)
        backend.sync()
        state.refresh()
        self.structure.check(thorough=True)
        self._frozen.keep_changed()
        header, items = entries.header(self._settings, state, backend), self._items()
        if attributes := self._attributes.item():
            items[ATTRIBUTES] = attributes
        if signal() and not is_behind:
            tensors = snapshot.outline(items, 0)[1].values()
            size = sum(tensor.numel() * tensor.element_size() for tensor, _ in tensors)
            self._say_how_long(f"The save of {in_bytes(size)}", size, saves=1)
        copy = snapshot.take(items, backend.layout, backend.group.rank, backend.group.size)
        segments, header.earlier_metrics, rows = self._history.split(state.history)
        header.origin = self._origin
        checksums = queue.SimpleQueue[dict[str, str]]()
        late = functools.partial(_within_time, checksums)
        name = self.writer.start(
            Save(header, copy, {METRICS: rows, **state.extras}, on_commit, segments, late)
        )
        self.saved, self.latest = header, self._folder.url_of(name)
        checksums.put(next_batch())  # only now, since making a batch may change what is tracked

    def is_saved(self) -> bool:
        saved, state = self.saved, self._state
        return saved is not None and (saved.step, saved.progress) == (state.step, state.progress)

    def check_can_save(self) -> None:
        """Find state that no checkpoint can hold now, and not hours from now."""
        snapshot.outline(self._items(), self._backend.group.rank)

    def wait(self) -> None:
        self._watchdog.phase(Phase.WRITING)
        self.writer.wait()
        self._watchdog.phase(Phase.AGREEING)

    @contextlib.contextmanager
    def finishing_saves(self) -> Iterator[None]:
        """However the loop ends, let the save in flight commit."""
        try:
            yield
        except (Exception, SystemExit):
            try:
                self.wait()
            except Error as second:
                warn_once(str(second))
            raise
        except GeneratorExit:  # the caller left steps() early
            self.wait()
            raise
        self.wait()

    def _items(self) -> dict[str, Item]:
        return entries.items(self._state, self._backend.device.type, self._config.checkpoint.frozen)

    def _say_how_long(self, what: str, size: int, saves: int) -> None:
        """After a signal, saving has to fit in the machine's notice."""
        seconds = saves * (self.writer.write_s or size / _USUAL_BYTES_PER_S)
        basis = "by the last save" if self.writer.write_s else "at a guess"
        say(f"{what} should take about {math.ceil(seconds):,} s, {basis}.")


def _within_time(checksums: "queue.SimpleQueue[dict[str, str]]") -> dict[str, str]:
    try:
        return checksums.get(timeout=_NEXT_BATCH_S)
    except queue.Empty:  # slow data must not hold a save up
        return {}
