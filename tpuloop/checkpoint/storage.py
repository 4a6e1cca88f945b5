"""The few file operations that a run needs, on a disk or in a bucket.

Only FileNotFoundError means absent. Any other failure is a StorageError, which is never taken for
damage or for an empty run.
"""

import contextlib
import errno
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

import numpy as np

from tpuloop.errors import CheckpointError, Transient
from tpuloop.process import watching

T = TypeVar("T")
R = TypeVar("R")
Bytes = bytes | memoryview
TEMPORARY = ".tmp"
_BLOCK = 8 * 2**20  # written at once
_LARGE = 2**20


class StorageError(CheckpointError):
    """The disk or the bucket failed."""


class Outage(StorageError, Transient):
    """The bucket has not answered for as long as it is retried."""


class Storage(Protocol):
    """A folder. Paths are relative to it, with forward slashes."""

    root: str
    local: bool = False
    streams: int = 1  # how many operations are worth running at once
    has_other_readers: bool = False  # which are about to read the same bytes
    moved: int = 0  # about how many bytes have been read and written

    def map(self, work: Callable[[T], R], items: Iterable[T], threads: int = 0) -> Sequence[R]:
        """`work` for each item, `streams` at a time. After an error, no more are begun."""
        items = tuple(items)
        if (threads := min(max(threads, self.streams), len(items))) <= 1:
            return [work(item) for item in items]
        with ThreadPoolExecutor(threads) as pool:
            futures = [pool.submit(work, item) for item in items]
            try:
                wait(futures, return_when=FIRST_EXCEPTION)
            finally:
                pool.shutdown(cancel_futures=True)
        return [future.result() for future in futures]

    def on_the_wire(self) -> int:
        """Like `moved`, with the transfers in flight. It may miss what moved between two calls."""
        return self.moved

    def watched(self, on_progress: Callable[[], None]) -> AbstractContextManager[None]:
        """Goes around a save or a restore, which has not stalled while its bytes move."""
        return watching(lambda: (self.moved, self.on_the_wire()), on_progress)

    def url(self, path: str = "") -> str:
        return f"{self.root}/{path}".rstrip("/")

    def list(self, folder: str) -> dict[str, int | None]:
        """Each file's size, and None for each folder. Empty if `folder` does not exist."""

    def folders(self, folder: str) -> Sequence[str]:
        return [name for name, size in self.list(folder).items() if size is None]

    def read_into(self, path: str, offset: int, buffer: memoryview) -> int:
        """Fill `buffer`, or as much of it as the file holds. Returns the bytes read."""

    def write(self, path: str, chunks: Sequence[Bytes]) -> None:
        """Write a file, durably. A kill may leave part of it."""

    def replace(self, path: str, data: bytes) -> None:
        """Write a file, durably. A kill leaves the old contents or the new."""

    def create(self, path: str, data: bytes) -> None:
        """Write a new file, or raise FileExistsError."""

    def remove(self, path: str) -> None:
        """Delete a file, if it is there."""

    def replace_all(self, files: Mapping[str, Sequence[Bytes]]) -> None:
        """Write files, in order. None is ever seen in part under its own name."""
        for path, chunks in files.items():
            self.write(path, chunks)  # an object appears only once its upload is complete

    def in_parts(self, slices: Any, tensors: Any) -> Sequence[Any]:
        """A rank's slices, cut into those of each of its files."""
        return [slices]

    def remove_bare_folder(self, folder: str) -> None:
        """A hierarchical bucket keeps a folder when its last file has gone."""
        return

    def abort_uploads(self, prefix: str) -> None:
        """Those that a kill has left unfinished, which S3 would bill for ever."""
        return

    def is_link(self, path: str) -> bool:
        return False

    def is_protected(self, folder: str) -> bool:
        """Whether a folder, or anything in it, is known to be write-protected."""
        return False

    def read(self, path: str, limit: int) -> bytes:
        """A whole file, or ValueError if it has more than `limit` bytes."""
        folder, _, name = path.rpartition("/")
        size = self.list(folder).get(name)
        if size is None:
            raise FileNotFoundError(self.url(path))
        if size > limit:
            raise ValueError(f"it is over the limit of {limit:,} bytes")
        buffer = memoryview(bytearray(size))
        return bytes(buffer[: self.read_into(path, 0, buffer)])


class Disk(Storage):
    local = True

    def __init__(self, root: str) -> None:
        self.path = Path(root).expanduser().absolute()
        self.root = str(self.path)

    def list(self, folder: str) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        with contextlib.suppress(FileNotFoundError), self._failing("list", folder, errno.ENOENT):
            for entry in os.scandir(self.path / folder):
                with contextlib.suppress(FileNotFoundError):  # pruned while we look
                    if entry.is_file() or entry.is_dir():
                        found[entry.name] = entry.stat().st_size if entry.is_file() else None
        return found

    def folders(self, folder: str) -> Sequence[str]:
        """Without the files' sizes, which take long to get for a dataset."""
        with self._failing("list", folder):
            return [entry.name for entry in os.scandir(self.path / folder) if entry.is_dir()]

    def read_into(self, path: str, offset: int, buffer: memoryview) -> int:
        with self._failing("read", path, errno.ENOENT), open(self.path / path, "rb") as file:
            file.seek(offset)
            count = file.readinto(buffer)
            if count >= _LARGE and not self.has_other_readers and hasattr(os, "posix_fadvise"):
                # The next read then takes these pages of the cache, in place of fresh memory.
                behind = max(offset - 4 * _BLOCK, 0)
                os.posix_fadvise(
                    file.fileno(), behind, offset + count - behind, os.POSIX_FADV_DONTNEED
                )
        self.moved += count
        return count

    def write(self, path: str, chunks: Sequence[Bytes]) -> None:
        with self._failing("write", path):
            _sync_folder(self._write(path, chunks, "wb").parent)

    def replace(self, path: str, data: bytes) -> None:
        with self._failing("write", path):
            temporary = self._write(path + TEMPORARY, [data], "wb")
            temporary.replace(self.path / path)
            _sync_folder(temporary.parent)

    def replace_all(self, files: Mapping[str, Sequence[Bytes]]) -> None:
        """All are written before any is renamed, so that a full disk changes nothing."""
        try:
            for path, chunks in files.items():
                with self._failing("write", path):
                    self._write(path + TEMPORARY, chunks, "wb")
            for path in files:
                with self._failing("write", path):
                    (self.path / (path + TEMPORARY)).replace(self.path / path)
                    _sync_folder((self.path / path).parent)
        except BaseException:
            for path in files:
                with contextlib.suppress(StorageError):
                    self.remove(path + TEMPORARY)
                self.remove_empty_folders(path, top=path.partition("/")[0])
            raise

    def is_link(self, path: str) -> bool:
        return (self.path / path).is_symlink()

    def is_protected(self, folder: str) -> bool:
        paths = [self.path / folder, *(self.path / folder).rglob("*")]
        return any(  # root has access to all, so the mode counts too
            not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222)
            for path in paths
            if path.exists() and not path.is_symlink()
        )

    def create(self, path: str, data: bytes) -> None:
        with self._failing("create", path, errno.EEXIST):
            _sync_folder(self._write(path, [data], "xb").parent)

    def append(self, path: str, data: bytes) -> None:
        """Add to a file. One that is gone is not made again: it would lack its start."""
        with self._failing("write", path), open(self.path / path, "ab", opener=_existing) as file:
            file.write(data)

    def remove(self, path: str) -> None:
        with self._failing("delete", path):
            (self.path / path).unlink(missing_ok=True)

    def remove_empty_folders(self, path: str, top: str) -> None:
        """Delete the folders that led to `path`, up to and including `top`, if they are empty."""
        while path != top:
            path = path.rpartition("/")[0]
            with contextlib.suppress(OSError):  # not empty: what is left may be the user's
                (self.path / path).rmdir()

    def _write(self, path: str, chunks: Sequence[Bytes], mode: str) -> Path:
        target = self.path / path
        _make_folder(target.parent)
        with open(target, mode, buffering=0) as file, ThreadPoolExecutor(1) as pool:
            syncs: list[Future[None]] = []  # of a large file's start, while its end is copied
            for block in _in_blocks(chunks):
                _write_block(file, block)
                self.moved += len(block)
                if len(block) == _BLOCK and (not syncs or syncs[-1].done()):
                    syncs.append(pool.submit(os.fsync, file.fileno()))
            os.fsync(file.fileno())
            for sync in syncs:
                sync.result()  # the kernel reports an error only once
        return target

    @contextlib.contextmanager
    def _failing(self, action: str, path: str, *expected: int) -> Iterator[None]:
        """Turn an OSError into a StorageError, unless the caller expects its errno."""
        try:
            yield
        except OSError as error:
            if error.errno in expected:
                raise
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            advice = ". Free some space, and run the same command again" if full else ""
            message = f"cannot {action} {self.url(path)}: {error.strerror}{advice}"
            raise StorageError(message) from error


def _existing(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_CREAT)


def _in_blocks(chunks: Iterable[Bytes]) -> Iterator[memoryview]:
    """The same bytes, in one buffer that starts on a page. All blocks but the last fill it."""
    buffer, used = memoryview(mmap.mmap(-1, _BLOCK)), 0
    target = np.frombuffer(buffer, np.uint8)  # whose copies let the loop's thread run
    for chunk in chunks:
        rest = np.frombuffer(chunk, np.uint8)
        while count := min(len(rest), _BLOCK - used):
            target[used : used + count], rest, used = rest[:count], rest[count:], used + count
            if used == _BLOCK:
                yield buffer
                used = 0
    yield buffer[:used]


def _write_block(file: IO[bytes], block: memoryview) -> None:
    """A whole block goes past the page cache, whose fresh memory would be most of a save's cost."""
    if len(block) == _BLOCK and hasattr(os, "O_DIRECT"):
        import fcntl

        flags = fcntl.fcntl(file, fcntl.F_GETFL)
        try:
            fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
            block = block[file.write(block) :]
        except OSError as error:
            if error.errno != errno.EINVAL:  # as from a file system that has no such writes
                raise
        finally:
            fcntl.fcntl(file, fcntl.F_SETFL, flags)
    while block:
        block = block[file.write(block) :]


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        try:
            folder.mkdir(exist_ok=True)
        except FileExistsError:
            raise OSError(errno.ENOTDIR, f"{folder} is not a folder") from None
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """A new file's name is durable only once its folder is."""
    if sys.platform == "win32":  # which cannot open a folder
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts have nothing to sync
            raise
    finally:
        os.close(descriptor)
