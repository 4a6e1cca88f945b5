"""Storage in a bucket, through fsspec: many transfers at once, each retried by itself."""

import asyncio
import concurrent.futures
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
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any

import fsspec
import fsspec.asyn
import fsspec.config

from tpuloop.checkpoint.manifest import StoredTensor
from tpuloop.checkpoint.slices import HostSlice
from tpuloop.checkpoint.storage import Bytes, Outage, Storage, StorageError
from tpuloop.errors import ConfigError, causes
from tpuloop.process import warn

_EXTRAS = {"gs": ("gcs", "gcsfs"), "gcs": ("gcs", "gcsfs"), "s3": ("s3", "s3fs")}
_STREAMS = 16
_RANGE = 8 * 2**20  # read by one request
_LARGEST_PUT = 64 * 2**20
_MOST_PARTS = 9000  # S3 takes 10,000
_TCP_BYTES_AT = 120  # those acknowledged and received, in Linux's tcp_info
# A client's own clock runs while a request drains from the link's buffers, and it then sends the
# request again in silence. So that clock is only a last resort, and `_heard` tells a dead link.
_CLIENT_TIMEOUT_S = 600
LEAST_SILENCE_S = 15.0
_TIDYING_S = 30  # for a request that a run can do without
Slices = dict[str, list[HostSlice]]

SLICE_BYTES = 8 * 2**20
_MOST_SLICES, _FILES = 4, 64  # a file grows to that many slices, so that there are about so many

_clients: dict[tuple[str, int], Any] = {}  # by scheme and process
_renewing = threading.Lock()

if hasattr(os, "register_at_fork"):  # older fsspec leaves a forked worker waiting on a dead thread
    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


class Bucket(Storage):
    streams = _STREAMS

    def __init__(self, url: str, retry_s: float) -> None:
        scheme, _, rest = url.partition("://")
        if scheme not in _EXTRAS or not rest.strip("/"):
            raise ConfigError(f"{url} should be a local path, gs://bucket/... or s3://bucket/...")
        self.root, self._is_s3 = url.rstrip("/"), scheme == "s3"
        self._scheme, self._retry_s = scheme, retry_s
        self._slots = threading.Semaphore(_STREAMS)
        self._answered = self._warned = -math.inf  # when each last happened
        self._wire, self._counts = 0, weakref.WeakKeyDictionary[Any, int]()
        self._counting = threading.Lock()
        try:
            self._fs = _client(scheme)
        except ImportError:
            extra, package = _EXTRAS[scheme]
            raise ConfigError(
                f"{url} needs tpuloop's `{extra}` extra: pip install {package}"
            ) from None

    def list(self, folder: str) -> dict[str, int | None]:
        try:
            entries = self._request("list", folder, "_ls", detail=True)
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
            data = self._request("read", path, "_cat_file", **span)[: len(window)]
            window[: len(data)] = data
            self.moved += len(data)
            return len(data)

        return sum(self.map(read_range, range(0, len(buffer), _RANGE)))

    def write(self, path: str, chunks: Sequence[Bytes]) -> None:
        if all(size <= _LARGEST_PUT for size in itertools.accumulate(map(len, chunks))):
            self.replace(path, b"".join(chunks))
        else:  # only an export is so large: a checkpoint comes in parts
            self.abort_uploads(path)
            self._retry("upload", path, lambda url: self._stream(url, chunks))

    def replace(self, path: str, data: bytes) -> None:
        self._request("upload", path, "_pipe_file", data)
        self.moved += len(data)

    def create(self, path: str, data: bytes) -> None:
        self._request("create", path, "_pipe_file", data, mode="create")

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request("delete", path, "_rm_file")  # not `rm`, which expands wildcards

    def in_parts(self, slices: Slices, tensors: Mapping[str, StoredTensor]) -> Sequence[Slices]:
        return in_parts(slices, tensors)

    def remove_bare_folder(self, folder: str) -> None:
        inside = self.list(folder)
        if not self._is_s3 and all(size is None for size in inside.values()):
            for name in inside:
                self.remove_bare_folder(f"{folder}/{name}")
            bucket, key, *_ = self._fs.split_path(self.url(folder))
            with contextlib.suppress(Exception):  # one that stays costs only a listing
                self._fs.call("DELETE", "b/{}/folders/{}", bucket, f"{key}/", timeout=_TIDYING_S)

    def abort_uploads(self, prefix: str) -> None:
        if not self._is_s3:  # GCS bills nothing for an upload that was never finished
            return
        bucket, key, *_ = self._fs.split_path(self.url(prefix))
        with contextlib.suppress(Exception):  # it takes rights that a run does not need
            call = functools.partial(self._fs.call_s3, Bucket=bucket, timeout=_TIDYING_S)
            found = call("list_multipart_uploads", Prefix=key)
            for upload in found.get("Uploads", []):
                which = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                call("abort_multipart_upload", **which)

    def on_the_wire(self) -> int:
        """By the kernel's count for each connection: neither client reports inside a request."""
        # Either error means that this is not Linux, or that a connection has just closed.
        with self._counting, contextlib.suppress(AttributeError, RuntimeError):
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

    def _request(self, action: str, path: str, method: str, *args: Any, **kw: Any) -> Any:
        """`method` is one of the client's coroutines, which fsspec names with an underscore."""
        return self._retry(
            action, path, lambda url: self._heard(getattr(self._fs, method)(url, *args, **kw))
        )

    def _heard(self, request: Coroutine[Any, Any, Any]) -> Any:
        """The request's result, unless the whole link falls silent first."""
        future = asyncio.run_coroutine_threadsafe(request, self._fs.loop)
        limit = max(LEAST_SILENCE_S, self._retry_s / 3)
        life, since = None, time.monotonic()
        try:
            while not concurrent.futures.wait([future], limit / 20).done:
                if life != (life := (self.on_the_wire(), self._answered)):
                    since = time.monotonic()
                elif self._wire and time.monotonic() > since + limit:  # 0 if nothing is counted
                    raise TimeoutError(f"no byte has moved for {limit:.0f} s")
            return future.result()
        finally:
            future.cancel()

    def _retry(self, action: str, path: str, attempt: Callable[[str], Any]) -> Any:
        """`attempt(url)`, until it works, or the store has been down for `retry_s`."""
        url, down_since, pause = self.url(path), None, 0.5
        is_renewed = False
        while True:
            client = self._fs
            try:
                with self._slots:
                    result = attempt(url)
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
                if _is_refusal(error):
                    if is_renewed:
                        raise StorageError(problem) from error
                    # A client keeps its credentials, and the user's may have changed since.
                    self._fs, is_renewed = _client(self._scheme, refused=client), True
                    continue
                if down_since is None or self._answered > down_since:
                    down_since = now
                if now + pause > down_since + self._retry_s:
                    raise Outage(problem) from error
                if now > self._warned + pause / 2:  # one line for all the transfers in flight
                    self._warned = now
                    warn(f"{problem}. Trying again in {pause:g} s.")
                time.sleep(pause)
                pause = min(2 * pause, 30, max(0.5, self._retry_s / 4))


def _client(scheme: str, refused: Any = None) -> Any:
    """This process's client, or a new one if that is the one that was `refused`."""
    key = scheme, os.getpid()
    with _renewing:
        if _clients.get(key, refused) is refused:
            _clients[key] = _new_client(scheme, _event_loop(*key))
        return _clients[key]


@functools.cache
def _event_loop(_scheme: str, _pid: int) -> asyncio.AbstractEventLoop:
    """On fsspec's own, a dataset's reads would pass for the progress of a save."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tpuloop-bucket", daemon=True).start()
    return loop


def _new_client(scheme: str, loop: asyncio.AbstractEventLoop) -> Any:
    """Not one of fsspec's shared clients: those tell that the user's code has opened a bucket."""
    kind = fsspec.get_filesystem_class(scheme)
    options: dict[str, Any] = {"loop": loop, "skip_instance_cache": True}
    options["use_listings_cache"] = False  # it would hide what other hosts write
    own = fsspec.config.apply_config(kind, {})  # the user's settings win
    if scheme == "s3":
        ours = {"max_pool_connections": _STREAMS, "read_timeout": _CLIENT_TIMEOUT_S}
        options["config_kwargs"] = ours | own.get("config_kwargs", {})
        options["fixed_upload_size"] = True  # as R2 requires
    elif kind.__module__.startswith("gcsfs."):  # its default opens gRPC, after which forks crash
        from aiohttp import ClientTimeout
        from gcsfs.core import GCSFileSystem as kind  # type: ignore[no-redef]

        timeout = own.get("requests_timeout") or (own.get("session_kwargs") or {}).get("timeout")
        long = ClientTimeout(sock_connect=30, sock_read=_CLIENT_TIMEOUT_S)
        options["requests_timeout"] = timeout or long
    return kind(**options)


def _is_refusal(error: Exception) -> bool:
    """Whether the store said no, which waiting does not cure."""
    # gcsfs gives 401 also when it is the service for tokens that has not answered.
    for cause in causes(error):
        inside = [cause, *cause.args]
        if any(type(each).__name__ == "TransportError" for each in inside):
            return False
        if type(cause).__name__ == "RefreshError" and getattr(cause, "retryable", False):
            return False
    return (
        isinstance(error, PermissionError)
        or "Credentials" in type(error).__name__
        or str(error).startswith("Forbidden")
        or getattr(error, "code", None) in (401, 403)
    )


def in_parts(slices: Slices, tensors: Mapping[str, StoredTensor]) -> list[Slices]:
    """Cut a rank's slices into files that a bucket takes side by side, each in one request."""
    total = sum(each.data.nbytes for held in slices.values() for each in held)
    limit = min(max(SLICE_BYTES, total // _FILES), _MOST_SLICES * SLICE_BYTES)
    parts: list[Slices] = [{}]
    used = 0
    for key, held in slices.items():
        for piece in (piece for each in held for piece in _cut(each, tensors[key].shape)):
            if used and used + piece.data.nbytes > limit:
                parts.append({})
                used = 0
            parts[-1].setdefault(key, []).append(piece)
            used += piece.data.nbytes
    return parts


def _cut(held: HostSlice, shape: Sequence[int]) -> Iterator[HostSlice]:
    """Into contiguous views, sized by the whole `shape`, so that all ranks make one grid."""
    room = max(1, SLICE_BYTES // held.data.element_size())
    if math.prod(shape) <= room:
        yield held
        return
    steps = [max(1, room // math.prod(shape[dim + 1 :])) for dim in range(len(shape))]
    corners = [range(0, size, step) for size, step in zip(held.data.shape, steps, strict=True)]
    for corner in itertools.product(*corners):
        spans = tuple(slice(at, at + step) for at, step in zip(corner, steps, strict=True))
        start = tuple(map(sum, zip(held.start, corner, strict=True)))
        yield HostSlice(start, held.data[spans])
