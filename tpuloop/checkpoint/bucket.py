"""Storage in a bucket, through fsspec: many transfers at once, each retried by itself."""

import asyncio
import contextlib
import functools
import itertools
import math
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import fsspec
import fsspec.asyn
import fsspec.config

from tpuloop.checkpoint.storage import Bytes, Storage, StorageError
from tpuloop.errors import ConfigError
from tpuloop.process import warn

_EXTRAS = {"gs": ("gcs", "gcsfs"), "gcs": ("gcs", "gcsfs"), "s3": ("s3", "s3fs")}
_STREAMS = 16
_RANGE = 8 * 2**20  # read by one request
_LARGEST_PUT = 64 * 2**20
_MOST_PARTS = 9000  # S3 takes 10,000
_TCP_BYTES_AT = 120  # those acknowledged and received, in Linux's tcp_info

if hasattr(os, "register_at_fork"):  # older fsspec leaves a forked worker waiting on a dead thread
    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


class Bucket(Storage):
    streams = _STREAMS

    def __init__(self, url: str, patience_s: float) -> None:
        scheme, _, rest = url.partition("://")
        if scheme not in _EXTRAS or not rest.strip("/"):
            raise ConfigError(f"{url} should be a local path, gs://bucket/... or s3://bucket/...")
        self.root, self._is_s3 = url.rstrip("/"), scheme == "s3"
        self._patience_s = patience_s
        self._slots = threading.Semaphore(_STREAMS)
        self._answered = self._warned = -math.inf  # when each last happened
        self._wire, self._counts = 0, weakref.WeakKeyDictionary[Any, int]()
        try:
            self._fs = _client(scheme, os.getpid())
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
        def read_range(start: int) -> int:
            window = buffer[start : start + _RANGE]
            span = {"start": offset + start, "end": offset + start + len(window)}
            data = self._retry("read", path, self._fs.cat_file, **span)[: len(window)]
            window[: len(data)] = data
            self.moved += len(data)
            return len(data)

        return sum(self.map(read_range, range(0, len(buffer), _RANGE)))

    def write(self, path: str, chunks: Sequence[Bytes]) -> None:
        if all(size <= _LARGEST_PUT for size in itertools.accumulate(map(len, chunks))):
            self.replace(path, b"".join(chunks))
        else:  # only an export is so large: a checkpoint comes in parts
            self.abort_uploads(path)
            self._retry("upload", path, self._stream, chunks)

    def replace(self, path: str, data: bytes) -> None:
        self._retry("upload", path, self._fs.pipe_file, data)
        self.moved += len(data)

    def create(self, path: str, data: bytes) -> None:
        self._retry("create", path, self._fs.pipe_file, data, mode="create")

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._retry("delete", path, self._fs.rm_file)  # not `rm`, which expands wildcards

    def remove_bare_folder(self, folder: str) -> None:
        inside = self.list(folder)
        if not self._is_s3 and all(size is None for size in inside.values()):
            for name in inside:
                self.remove_bare_folder(f"{folder}/{name}")
            bucket, key, *_ = self._fs.split_path(self.url(folder))
            with contextlib.suppress(Exception):  # one that stays costs only a listing
                self._fs.call("DELETE", "b/{}/folders/{}", bucket, f"{key}/")

    def abort_uploads(self, prefix: str) -> None:
        if not self._is_s3:  # GCS bills nothing for an upload that was never finished
            return
        bucket, key, *_ = self._fs.split_path(self.url(prefix))
        with contextlib.suppress(Exception):  # it takes rights that a run does not need
            found = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key)
            for upload in found.get("Uploads", []):
                which = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                self._fs.call_s3("abort_multipart_upload", Bucket=bucket, **which)

    def on_the_wire(self) -> int:
        """By the kernel's count for each connection: neither client reports inside a request."""
        with contextlib.suppress(AttributeError, RuntimeError):  # not Linux, or one has just closed
            for transport in tuple(self._fs.loop._transports.values()):
                with contextlib.suppress(OSError, struct.error):
                    get = transport.get_extra_info("socket").getsockopt
                    info = get(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                    count = sum(struct.unpack_from("QQ", info, _TCP_BYTES_AT))
                    self._wire += count - self._counts.get(transport, 0)
                    self._counts[transport] = count
        return self._wire

    def _stream(self, url: str, chunks: Sequence[Bytes]) -> None:
        size = getattr(chunks, "nbytes", 0)
        block = max(_LARGEST_PUT // 2, -(-size // _MOST_PARTS // 2**20) * 2**20)
        file = self._fs.open(url, "wb", block_size=block)
        try:
            for chunk in chunks:
                for start in range(0, len(chunk), block):
                    file.write(chunk[start : start + block])
            file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            file.closed = True  # or closing it would commit the part that was sent
            raise

    def _retry(self, action: str, path: str, fn: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        """`fn(url, *args, **kw)`, until it works, or the store has been down for `patience_s`."""
        url, down_since, pause = self.url(path), None, 0.5
        while True:
            try:
                with self._slots:
                    result = fn(url, *args, **kw)
                self._answered = time.monotonic()
                return result
            except (FileNotFoundError, FileExistsError) as error:
                if isinstance(error, FileExistsError) or action not in ("upload", "create"):
                    raise
                problem = f"cannot {action} {url}: does the bucket exist? ({error})"
                raise StorageError(problem) from error
            except Exception as error:  # each store's client has errors of its own
                problem = f"cannot {action} {url}: {type(error).__name__}: {error}"
                now = time.monotonic()
                if "appendable" in str(error):
                    raise StorageError(f"{problem}. Use a bucket that is not zonal.") from error
                if down_since is None or self._answered > down_since:
                    down_since = now
                if _is_refusal(error) or now + pause > down_since + self._patience_s:
                    raise StorageError(problem) from error
                if now > self._warned + pause / 2:  # one line for all the transfers in flight
                    self._warned = now
                    warn(f"{problem}. Trying again in {pause:g} s.")
                time.sleep(pause)
                pause = min(2 * pause, 30, max(0.5, self._patience_s / 4))


@functools.cache
def _client(scheme: str, _pid: int) -> Any:
    """Not one of fsspec's shared clients: those tell that the user's code has opened a bucket."""
    kind = fsspec.get_filesystem_class(scheme)
    # On fsspec's event loop, a dataset's reads would pass for the progress of a save.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tpuloop-bucket", daemon=True).start()
    options: dict[str, Any] = {"loop": loop, "skip_instance_cache": True}
    options["use_listings_cache"] = False  # it would hide what other hosts write
    if scheme == "s3":
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": _STREAMS, **own}
        options["fixed_upload_size"] = True  # as R2 requires
    elif kind.__module__.startswith("gcsfs."):  # its default opens gRPC, after which forks crash
        from gcsfs.core import GCSFileSystem as kind  # type: ignore[no-redef]
    return kind(**options)


def _is_refusal(error: Exception) -> bool:
    """Whether the store said no, which waiting does not cure."""
    return (
        isinstance(error, PermissionError)
        or "Credentials" in type(error).__name__
        or str(error).startswith("Forbidden")
        or getattr(error, "code", None) in (401, 403)
    )
