"""Storage in a bucket, through fsspec, with retries."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import fsspec

from tpuloop.checkpoint.storage import Bytes, Storage, StorageError
from tpuloop.errors import ConfigError
from tpuloop.process import warn

_EXTRAS = {"gs": ("gcs", "gcsfs"), "gcs": ("gcs", "gcsfs"), "s3": ("s3", "s3fs")}
_PIECE = 32 * 2**20  # moved at a time, so that a tensor is never held twice


class Bucket(Storage):
    def __init__(self, url: str, patience_s: float) -> None:
        scheme, _, rest = url.partition("://")
        if scheme not in _EXTRAS or not rest.strip("/"):
            raise ConfigError(f"{url} should be a local path, gs://bucket/... or s3://bucket/...")
        self.root = url.rstrip("/")
        self._patience_s = patience_s
        try:
            # A cached listing would hide what other hosts write.
            self._fs = fsspec.filesystem(scheme, use_listings_cache=False)
        except ImportError:
            extra, package = _EXTRAS[scheme]
            raise ConfigError(
                f"{url} needs tpuloop's `{extra}` extra: pip install {package}"
            ) from None

    def list(self, folder: str) -> dict[str, int | None]:
        try:
            entries = self._retry("list", folder, self._fs.ls, detail=True)
        except FileNotFoundError:
            return {}
        prefix = self.url(folder).partition("://")[2] + "/"
        found = {}
        for entry in entries:
            name = entry["name"].removeprefix(prefix).rstrip("/")
            # Some tools leave an object that stands for the folder itself, and has no name.
            if name and entry["name"].startswith(prefix):
                found[name] = entry["size"] if entry["type"] == "file" else None
        return found

    def read_into(self, path: str, offset: int, buffer: memoryview) -> int:
        done = 0
        while done < len(buffer):
            end = offset + min(done + _PIECE, len(buffer))
            data = self._retry("read", path, self._fs.cat_file, start=offset + done, end=end)
            if not data:
                break
            data = data[: len(buffer) - done]
            buffer[done : done + len(data)] = data
            done += len(data)
        return done

    def write(self, path: str, chunks: Sequence[Bytes]) -> None:
        if all(size <= _PIECE for size in itertools.accumulate(map(len, chunks))):
            self.replace(path, b"".join(chunks))
        else:
            self._retry("upload", path, self._stream, chunks)

    def replace(self, path: str, data: bytes) -> None:
        self._retry("upload", path, self._fs.pipe_file, data)

    def create(self, path: str, data: bytes) -> None:
        self._retry("create", path, self._fs.pipe_file, data, mode="create")

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._retry("delete", path, self._fs.rm_file)  # not `rm`, which expands wildcards

    def _stream(self, url: str, chunks: Sequence[Bytes]) -> None:
        file = self._fs.open(url, "wb", block_size=_PIECE)
        try:
            for chunk in chunks:
                for start in range(0, len(chunk), _PIECE):
                    file.write(chunk[start : start + _PIECE])
            file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            file.closed = True  # or closing it would commit the part that was sent
            raise

    def _retry(self, action: str, path: str, fn: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        """`fn(url, *args, **kw)`, again and again until the store answers or time is up."""
        url = self.url(path)
        deadline, pause = time.monotonic() + self._patience_s, 0.5
        while True:
            try:
                return fn(url, *args, **kw)
            except (FileNotFoundError, FileExistsError) as error:
                if isinstance(error, FileExistsError) or action not in ("upload", "create"):
                    raise
                problem = f"cannot {action} {url}: does the bucket exist? ({error})"
                raise StorageError(problem) from error
            except Exception as error:  # each store's client has errors of its own
                problem = f"cannot {action} {url}: {type(error).__name__}: {error}"
                if _is_refusal(error) or time.monotonic() + pause > deadline:
                    raise StorageError(problem) from error
                warn(f"{problem}. Trying again in {pause:g} s.")
                time.sleep(pause)
                pause = min(2 * pause, 30)


def _is_refusal(error: Exception) -> bool:
    """Whether the store said no, which waiting does not cure."""
    return (
        isinstance(error, PermissionError)
        or "Credentials" in type(error).__name__
        or str(error).startswith("Forbidden")
        or getattr(error, "code", None) in (401, 403)
    )
