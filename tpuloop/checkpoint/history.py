"""The rows of metrics that belong to a checkpoint, stored once for all of a run's checkpoints.

A checkpoint holds only its latest rows. The earlier ones are in a chain of segments, each named by
the checksums of all rows before it and of all rows up to its end. So a rewind spoils none.
"""

import contextlib

import xxhash

from tpuloop.checkpoint.manifest import METRICS, Earlier, checksum
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.run_folder import CHECKPOINTS, HISTORY, open_storage
from tpuloop.checkpoint.storage import Storage
from tpuloop.process import warn

SEGMENT_BYTES = 2**14  # at the least


class History:
    """Knows how much of the rows is in this run's segments."""

    def __init__(self) -> None:
        self._digest, self._size = xxhash.xxh3_64(), 0

    def restore(self, checkpoint: Checkpoint, is_own: bool) -> bytes:
        """All of a checkpoint's rows."""
        earlier, is_stored = _earlier(checkpoint)
        if is_own and is_stored:
            self._digest, self._size = xxhash.xxh3_64(earlier), len(earlier)
        return earlier + checkpoint.metrics()

    def split(self, rows: bytearray) -> tuple[dict[str, bytes], Earlier | None, bytes]:
        """For a checkpoint: any new segment by its path, what names the chain, and the rest."""
        segments, rest = {}, bytes(rows[self._size :])
        if len(rest) >= SEGMENT_BYTES:
            before = self._digest.hexdigest()
            self._digest.update(rest)
            self._size += len(rest)
            segments[f"{HISTORY}/{before}-{self._digest.hexdigest()}"], rest = rest, b""
        earlier = Earlier(size=self._size, checksum=self._digest.hexdigest())
        return segments, earlier if self._size else None, rest


def rows_of(checkpoint: Checkpoint) -> bytes:
    return History().restore(checkpoint, is_own=False)


def _earlier(checkpoint: Checkpoint) -> tuple[bytes, bool]:
    """The rows before its own, and whether their segments are there. Training can do without."""
    wanted, storage = checkpoint.manifest.earlier_metrics, checkpoint.storage
    if wanted is None:
        return b"", True
    if not checkpoint.folder:  # it was named by its own folder
        storage = open_storage(checkpoint.url.rpartition(f"/{CHECKPOINTS}/")[0] or checkpoint.url)

    sizes = storage.list(HISTORY)
    by_end = {name.rpartition("-")[2]: name for name in sizes}
    chain, end = [], wanted.checksum
    while name := by_end.pop(end, None):
        chain.append((f"{HISTORY}/{name}", sizes[name] or 0))
        end = name.partition("-")[0]
    is_stored = sum(size for _, size in chain) == wanted.size

    view = [(METRICS, min(wanted.size, storage.list("").get(METRICS) or 0))]
    for files in (view, chain[::-1]):  # one file is quicker to read than many
        rows = b"".join(storage.map(lambda file: _start_of(storage, *file), files))
        if checksum(rows) == wanted.checksum:
            return rows, is_stored
    warn(
        f"the early rows of {METRICS} are left out: {checkpoint.url} keeps them in its run's "
        f"{HISTORY}, which is missing or damaged."
    )
    return b"", False


def _start_of(storage: Storage, path: str, size: int) -> bytearray:
    data = bytearray(size)
    with contextlib.suppress(FileNotFoundError):
        storage.read_into(path, 0, memoryview(data))
    return data
