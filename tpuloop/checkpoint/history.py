"""The rows of metrics that belong to a checkpoint, stored once for all of a run's checkpoints.

A checkpoint holds only its latest rows. The earlier ones are in a chain of segments, each named by
the checksums of all rows before it, of its own, and of all up to its end. So a rewind spoils none.
"""

import contextlib
import json
import re
from collections.abc import Iterable

import xxhash

from tpuloop.checkpoint.manifest import METRICS, Earlier, checksum
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.run_folder import CHECKPOINTS, HISTORY, open_storage
from tpuloop.checkpoint.storage import Storage
from tpuloop.errors import some
from tpuloop.process import warn

SEGMENT_BYTES = 2**14  # at the least
_START = checksum(b"")
_NAME = re.compile(r"[0-9a-f]{16}(-[0-9a-f]{16}){1,2}")


class History:
    """Knows how much of the rows is in this run's segments."""

    def __init__(self) -> None:
        self._digest, self._size = xxhash.xxh3_64(), 0

    def restore(self, checkpoint: Checkpoint, is_from_run_dir: bool) -> bytes:
        """All of a checkpoint's rows."""
        earlier, is_stored = _earlier(checkpoint)
        if is_from_run_dir and is_stored:
            self._digest, self._size = xxhash.xxh3_64(earlier), len(earlier)
        return earlier + checkpoint.metrics()

    def split(self, rows: bytearray) -> tuple[dict[str, bytes], Earlier | None, bytes]:
        """For a checkpoint: any new segment by its path, what names the chain, and the rest."""
        segments, rest = {}, bytes(rows[self._size :])
        if len(rest) >= SEGMENT_BYTES:
            before = self._digest.hexdigest()
            self._digest.update(rest)
            self._size += len(rest)
            name = f"{before}-{checksum(rest)}-{self._digest.hexdigest()}"
            segments[f"{HISTORY}/{name}"], rest = rest, b""
        earlier = Earlier(size=self._size, checksum=self._digest.hexdigest())
        return segments, earlier if self._size else None, rest


def rows_of(checkpoint: Checkpoint) -> bytes:
    return History().restore(checkpoint, is_from_run_dir=False)


def problem_of(checkpoint: Checkpoint) -> str | None:
    """What is wrong with the segments that a checkpoint needs."""
    if (wanted := checkpoint.manifest.earlier_metrics) is None:
        return None
    storage = run_storage(checkpoint)
    segments = _read(storage, _list(storage))
    chain = _chain(segments, wanted.checksum)
    if checksum(b"".join(segments[name] for name in chain)) == wanted.checksum:
        return None
    damaged = [name for name in chain if not _is_whole(name, segments)]
    return (
        f"The history of the metrics, in {storage.url(HISTORY)}, "
        + (f"has a damaged file: {some(damaged)}." if damaged else "lacks a file, or is damaged.")
        + f" It has the early rows of {METRICS}. If the run's own is whole, delete that folder, "
        "and the next save makes it again."
    )


def _earlier(checkpoint: Checkpoint) -> tuple[bytes, bool]:
    """The rows before its own, and whether their segments are there. Training can do without."""
    if (wanted := checkpoint.manifest.earlier_metrics) is None:
        return b"", True
    storage = run_storage(checkpoint)
    sizes = _list(storage)
    chain = _chain(sizes, wanted.checksum)
    is_stored = sum(sizes[name] for name in chain) == wanted.size

    # One file is quicker to read than many.
    view = _start_of(storage, METRICS, min(wanted.size, storage.list("").get(METRICS) or 0))
    if checksum(memoryview(view)) == wanted.checksum:
        return bytes(view), is_stored
    segments = _read(storage, sizes)
    rows = b"".join(segments[name] for name in chain)
    if checksum(rows) == wanted.checksum:
        return rows, is_stored
    warn(
        f"some early rows of {METRICS} are left out: {checkpoint.url} keeps them in its run's "
        f"{HISTORY}, where a file is missing or damaged."
    )
    return _what_is_left(segments, wanted.checksum, checkpoint.manifest.step), False


def _what_is_left(segments: dict[str, bytes], end: str, step: float) -> bytes:
    """Go back along the chain. At a gap, go on from the latest segment that comes before it."""
    steps = {name: _steps(segments[name]) for name in segments if _is_whole(name, segments)}
    kept: list[bytes] = []
    while True:
        for name in reversed(chain := _chain(steps, end)):
            kept, step = [segments[name], *kept], steps.pop(name)[0]
        if chain and chain[0].startswith(_START):
            return b"".join(kept)
        if not (before := [name for name in steps if steps[name][-1] <= step]):
            return b"".join(kept)
        end = max(before, key=lambda name: steps[name][-1]).rpartition("-")[2]


def _is_whole(name: str, segments: dict[str, bytes]) -> bool:
    """Before 0.3 a name lacked the segment's own checksum, so only the first could be verified."""
    before, *own, after = name.split("-")
    if own or before == _START:
        return checksum(segments[name]) == [*own, after][0]
    return bool(_steps(segments[name]))


def _steps(rows: bytes) -> list[int]:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return [int(json.loads(line)["step"]) for line in rows.splitlines()]
    return []


def _chain(names: Iterable[str], end: str) -> list[str]:
    """The segments that lead to a checksum, from the start or from a gap."""
    by_end, chain = {name.rpartition("-")[2]: name for name in names}, []
    while name := by_end.pop(end, None):
        chain.append(name)
        end = name.partition("-")[0]
    return chain[::-1]


def run_storage(checkpoint: Checkpoint) -> Storage:
    if checkpoint.folder:
        return checkpoint.storage
    return open_storage(checkpoint.url.rpartition(f"/{CHECKPOINTS}/")[0] or checkpoint.url)


def _list(storage: Storage) -> dict[str, int]:
    return {k: size or 0 for k, size in storage.list(HISTORY).items() if _NAME.fullmatch(k)}


def _read(storage: Storage, sizes: dict[str, int]) -> dict[str, bytes]:
    read = storage.map(lambda name: _start_of(storage, f"{HISTORY}/{name}", sizes[name]), [*sizes])
    return dict(zip(sizes, map(bytes, read), strict=True))


def _start_of(storage: Storage, path: str, size: int) -> bytearray:
    data = bytearray(size)
    with contextlib.suppress(FileNotFoundError):
        storage.read_into(path, 0, memoryview(data))
    return data
