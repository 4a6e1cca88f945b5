"""Start the worker processes that make batches. Only a job that has workers imports this.

They are forks of the training process, except where a fork may hang: on TorchTPU, or once a
bucket's client is open. There they fork from a server that has opened neither, and get a pickled
copy of the data through a file.
"""

import contextlib
import fcntl
import functools
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import sys
import tempfile
import threading
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader

from tpuloop.data.batches import CannotPickle, DataError, Source, failure
from tpuloop.data.seeding import search_data
from tpuloop.errors import Error
from tpuloop.process import NO_CONTEXT, STOP_SIGNALS, die_with_parent
from tpuloop.state import State
from tpuloop.values import CONTAINERS, FlatTree, digest, is_scalar, is_users, items_of

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_CLIENTS = ("gcsfs.core", "GCSFileSystem"), ("s3fs.core", "S3FileSystem")


@contextlib.contextmanager
def in_workers(source: Source, starts: range, count: int, pin: bool, forks: bool) -> Iterator[Any]:
    """The batches at `starts`. Unless it `forks`, they may begin with a CannotPickle."""
    if forks:
        yield from _run_workers(source, starts, count, pin, NO_CONTEXT)
    else:
        with _pickled(source) as copy:
            yield from _run_workers(copy, starts, count, pin, _starting_from_server())


def _run_workers(
    source: Any, starts: range, count: int, pin: bool, starting: AbstractContextManager[None]
) -> Iterator[Any]:
    forks = isinstance(source, Source)
    method = ("fork" if forks else "forkserver") if sys.platform == "linux" else None
    loader: DataLoader[Any] = DataLoader(
        starts,  # type: ignore[arg-type]
        batch_size=None,
        num_workers=count,
        collate_fn=functools.partial(_make, source),
        pin_memory=pin,
        worker_init_fn=functools.partial(_start_worker, os.getpid() if forks else None),
        generator=torch.Generator(),  # or DataLoader would draw from the global one
        multiprocessing_context=method,
    )
    # Until workers can shrug them off.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with starting:
            iterator: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    try:
        yield iterator
    except (OSError, EOFError) as error:  # how a death shows when a batch was on its way
        sentinels = {worker.sentinel: worker for worker in iterator._workers}
        for ended in multiprocessing.connection.wait(list(sentinels), timeout=2):
            raise DataError(
                f"DataLoader worker (pid {sentinels[ended].pid}) died. "
                "If memory ran out, lower data.workers."
            ) from error
        raise
    finally:
        iterator._shutdown_workers()
        for worker in iterator._workers:
            worker.kill()  # it ignores SIGTERM, so DataLoader cannot end a stuck one
            worker.join()


def has_grpc() -> bool:
    """Once gRPC has started, a fork may crash."""
    channels = "_storage_control_client", "_grpc_client"
    return any(getattr(client, name, None) for client in bucket_clients() for name in channels)


def bucket_clients() -> list[Any]:
    """Those that the user's code has opened in this process. None survives a fork."""
    kinds = [
        getattr(sys.modules[module], name) for module, name in _CLIENTS if module in sys.modules
    ]
    kinds += [subclass for kind in kinds for subclass in kind.__subclasses__()]
    return [client for kind in kinds for client in list(vars(kind).get("_cache", {}).values())]


# In a worker


def _make(source: Any, start: int) -> FlatTree | Error:
    """Hands a worker's DataError over as it is: DataLoader would wrap it in a second traceback."""
    try:
        return _share(source[start])
    except (DataError, CannotPickle) as error:
        return error


def _start_worker(parent: int | None, _number: int) -> None:
    """A worker keeps going through a signal, for the save. It may start processes of its own."""
    if parent is None:  # a fork server stands between it and the training process
        threading.Thread(target=_die_with_trainer, daemon=True).start()
    else:
        die_with_parent(parent)
    multiprocessing.current_process().daemon = False  # or it could have no children
    pipe = _take_children_along() if sys.platform == "linux" else []
    for number in STOP_SIGNALS:  # not SIG_IGN or a mask, which children would inherit
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def in_child() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a pool ends its processes with it
        while pipe:
            os.close(pipe.pop())

    os.register_at_fork(after_in_child=in_child)


def _die_with_trainer() -> None:
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    trainer.join()
    os._exit(1)


def _take_children_along() -> list[int]:
    """Have Linux kill all that this process starts, once it dies in any way.

    It leads a new process group, and holds both ends of a pipe. Its death closes one end first,
    and the other end is set to report that to the group with SIGKILL.
    """
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # so that it can still print to a terminal
    pipe = list(os.pipe())
    for end in pipe:
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return pipe


def _share(batch: FlatTree) -> FlatTree:
    """For a worker. DataLoader would do this on a thread that drops the batch if it fails."""
    try:
        for tensor in batch.tensors:
            if tensor.is_cpu and tensor.layout is torch.strided:
                tensor.share_memory_()
    except RuntimeError:
        raise failure("a worker could not hand its batch over") from None
    return batch


# For workers that are not forks of the training process


class _PickledSource:
    """Stands for a source, which each worker loads. Its tensors share the file's memory."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._source: Source | None = None

    def __getitem__(self, start: int) -> FlatTree:
        self._source = self._source or self._load()
        return self._source[start]

    def _load(self) -> Source:
        try:
            source, values, environment = torch.load(self._path, mmap=True, weights_only=False)
        except Exception as error:
            raise CannotPickle(f"it does not unpickle ({error})") from None
        os.environ.update(environment)
        for path, value in _plain_values(source).items():
            if values.get(path, value) != value:  # such as a global that was set after the import
                raise CannotPickle(f"{path} has another value in a fresh process")
        return source


@contextlib.contextmanager
def _pickled(source: Source) -> Iterator[_PickledSource]:
    pickling = types.ModuleType("pickling")
    vars(pickling).update(Pickler=_Pickler, dump=cloudpickle.dump)
    contents = source, _plain_values(source), {**os.environ, _AUTOLOAD: "0"}
    with tempfile.NamedTemporaryFile(prefix="tpuloop-data-") as file:
        try:
            torch.save(contents, file.name, pickling, cloudpickle.DEFAULT_PROTOCOL)
        except CannotPickle:
            raise
        except Exception as error:
            raise CannotPickle(f"it does not pickle ({error})") from None
        _prepare_server(source)
        yield _PickledSource(file.name)


def _prepare_server(source: Source) -> None:
    """The server imports the data's modules once, so that each eval's workers start at once."""
    parts = source.dataset, source.collate
    modules = [getattr(part, "__module__", None) or "__main__" for part in parts]
    installed = [name for name in modules if not is_users(name)]  # the user's may be edited
    libraries = [name for part in modules if is_users(part) for name in _imports_of(part)]
    multiprocessing.forkserver.set_forkserver_preload([__name__, *installed, *libraries])
    multiprocessing.resource_tracker.ensure_running()  # now, since that unblocks signals


@contextlib.contextmanager
def _starting_from_server() -> Iterator[None]:
    """They are to load no back end, and not to run the user's script again."""
    main, autoload = sys.modules["__main__"], os.environ.get(_AUTOLOAD, "1")
    sys.modules["__main__"], os.environ[_AUTOLOAD] = types.ModuleType("__main__"), "0"
    try:
        yield
    finally:
        sys.modules["__main__"], os.environ[_AUTOLOAD] = main, autoload


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, State):
            raise CannotPickle("it refers to the engine or its state")
        if isinstance(obj, torch.Tensor) and not obj.is_cpu:
            raise CannotPickle("it holds a tensor that is on the TPU")
        return super().reducer_override(obj)


def _plain_values(source: Source) -> dict[str, str]:
    """The numbers and texts in the globals and classes that the data names, which no pickle has."""
    search = search_data({"the dataset": source.dataset, "the collate function": source.collate})
    held = {slot.path: slot.get() for slot in search.slots}
    for path, value, is_global in search.whole:
        if is_global and isinstance(value, CONTAINERS):
            held[f"what is in {path}"] = tuple(filter(is_scalar, items_of(value, 256).values()))
    return {path: digest(value) for path, value in held.items() if is_scalar(value)}


def _imports_of(module: str) -> list[str]:
    values = vars(sys.modules[module]).values() if module in sys.modules else ()
    names = [
        each.__name__ if isinstance(each, types.ModuleType) else each.__module__
        for each in values
        if isinstance(each, types.ModuleType | types.FunctionType | type)
    ]
    return [name for name in names if not is_users(name) and not name.startswith("torch_")]
