"""Data workers that are not forks of the training process, for TorchTPU, where a fork may hang.

They fork from a server that has never opened a device, and get the data through a file.
"""

import contextlib
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import sys
import tempfile
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch

from tpuloop.data.batches import CannotPickle, Source
from tpuloop.data.seeding import search_data
from tpuloop.state import State
from tpuloop.values import CONTAINERS, Packed, digest, is_scalar, is_users, items_of

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


class PickledSource:
    """Stands for a source, which each worker loads. Its tensors share the file's memory."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._source: Source | None = None

    def __getitem__(self, start: int) -> Packed:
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
def copy_of(source: Source) -> Iterator[PickledSource]:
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
        yield PickledSource(file.name)


def _prepare_server(source: Source) -> None:
    """The server imports the data's modules once, so that each eval's workers start at once."""
    parts = source.dataset, source.collate
    modules = [getattr(part, "__module__", None) or "__main__" for part in parts]
    installed = [name for name in modules if not is_users(name)]  # the user's may be edited
    libraries = [name for part in modules if is_users(part) for name in _imports_of(part)]
    multiprocessing.forkserver.set_forkserver_preload([__name__, *installed, *libraries])
    multiprocessing.resource_tracker.ensure_running()  # now, since that unblocks signals


@contextlib.contextmanager
def starting_workers() -> Iterator[None]:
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
