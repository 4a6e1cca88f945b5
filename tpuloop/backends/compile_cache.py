"""`train.compile_cache`: keep what a compiler has made, for later launches and other machines.

The compiler itself sees only a scratch folder of this process's. Entries are checked on their way
in, and copied out in the background, so nothing that is wrong with the cache can reach it.
"""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

from tpuloop.backends.base import SCRATCH
from tpuloop.checkpoint.manifest import checksum
from tpuloop.checkpoint.run_folder import open_storage
from tpuloop.checkpoint.storage import StorageError
from tpuloop.process import cache_home, say_once, warn

MOST_BYTES = 5 * 2**30  # of the cache that `auto` stands for
_RETRY_S = 10  # compiling again is quicker than waiting out an outage
_NOT_RESULTS = ".lock", ".tmp", ".pyc"


class CompileCache:
    """`job` chooses which entries are worth fetching. The compiler's own keys say which are valid.

    An entry holds a file's path and its bytes, and is named by the checksums of that path and of
    the whole entry. So any number of ranks and runs may write at once.
    """

    def __init__(self, location: str, job: str) -> None:
        self._is_ours = location == "auto"
        self._storage = open_storage(
            cache_home("compiled") if self._is_ours else location, _RETRY_S
        )
        self._job, self.folder = checksum(job.encode()), _scratch(os.getpid())
        self._known: set[str] = set()  # the paths that the cache has
        self._writer, self._has_failed = ThreadPoolExecutor(1, "tpuloop-compiled"), False

    def fetch(self) -> None:
        with self._may_fail():
            sizes = self._storage.list(self._job)
            # Two compiles of one program may differ in their bytes, and either will do.
            names = {name.partition("-")[0]: name for name in sorted(sizes) if sizes[name]}
            self._storage.map(lambda name: self._fetch(name, sizes[name] or 0), names.values())
            if self._is_ours and sizes:
                os.utime(self._storage.url(self._job))  # for `_trim`

    def keep(self) -> None:
        """Copy out what is new. Call it between steps, when no compiler is in mid-file."""
        if self._has_failed:
            return
        found = (
            os.path.join(top, name) for top, _, names in os.walk(self.folder) for name in names
        )
        paths = {
            os.path.relpath(each, self.folder) for each in found if not each.endswith(_NOT_RESULTS)
        }
        if new := sorted(paths - self._known):
            self._known.update(new)
            self._writer.submit(self._store, new)

    def close(self) -> None:
        self.keep()
        self._writer.shutdown()

    def _fetch(self, name: str, size: int) -> None:
        entry = bytearray(size)
        with contextlib.suppress(FileNotFoundError):  # another run has trimmed it
            self._storage.read_into(f"{self._job}/{name}", 0, memoryview(entry))
        path, _, data = entry.partition(b"\0")
        if name != _name(entry) or path.startswith(b"/") or b".." in path.split(b"/"):
            say_once("The compile cache has incomplete entries, which will be compiled again.")
            with contextlib.suppress(StorageError):  # so that a good one can take its place
                self._storage.remove(f"{self._job}/{name}")
            return
        target = self.folder / path.decode()
        if not target.exists():  # an earlier launch in this process may be running it
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_name(f"{target.name}.tmp")
            partial.write_bytes(data)
            partial.replace(target)
        self._known.add(path.decode())

    def _store(self, paths: list[str]) -> None:
        def store(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                entry = path.encode() + b"\0" + (self.folder / path).read_bytes()
                self._storage.write(f"{self._job}/{_name(entry)}", [entry])

        with self._may_fail():
            self._storage.map(store, paths)
            if self._is_ours:
                _trim(Path(self._storage.root))

    @contextlib.contextmanager
    def _may_fail(self) -> Iterator[None]:
        try:
            yield
        except (StorageError, OSError) as error:
            if not self._has_failed:
                warn(f"the run goes on, but a later launch may compile again: {error}")
            self._has_failed = True


def _name(entry: bytes | bytearray) -> str:
    path = entry[: max(entry.find(b"\0"), 0)]
    return f"{checksum(bytes(path))}-{checksum(memoryview(entry))}"


def _trim(root: Path) -> None:
    """Delete entries until the cache fits, from the job that ran longest ago on."""
    with contextlib.suppress(FileNotFoundError):  # another run is at it too
        entries = [(path.parent.stat().st_mtime, path.stat(), path) for path in root.glob("*/*")]
        excess = sum(stat.st_size for _, stat, _ in entries) - MOST_BYTES
        for _, stat, path in sorted(entries, key=lambda each: (each[0], each[1].st_mtime)):
            if excess <= 0:
                return
            path.unlink()
            excess -= stat.st_size


@functools.cache  # a runtime takes its folder once
def _scratch(pid: int) -> Path:
    """It goes when the process ends, or after a kill when the next one starts."""
    for old in Path(tempfile.gettempdir()).glob(f"{SCRATCH}*/held.lock"):
        with contextlib.suppress(OSError), filelock.FileLock(old, timeout=0):
            shutil.rmtree(old.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=SCRATCH))
    lock = filelock.FileLock(folder / "new.lock", thread_local=False)
    lock.acquire()
    (folder / "new.lock").rename(folder / "held.lock")  # so that no one sees it before it is held

    def remove() -> None:
        if os.getpid() == pid and lock.is_locked:
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    return folder
