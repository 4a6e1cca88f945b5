"""Read one checkpoint. No byte is handed on before its checksum has matched."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from tpuloop.checkpoint.encoding import DTYPES, decode
from tpuloop.checkpoint.manifest import (
    MANIFEST,
    MAX_BYTES,
    METRICS,
    Damaged,
    File,
    Piece,
    Pruned,
    Slice,
    parse,
)
from tpuloop.checkpoint.slices import Box, deferred, raw
from tpuloop.checkpoint.storage import Storage

_THREADS = 4
_WINDOW = 8 * 2**20  # a piece that nobody keeps is checked through this much memory


@dataclasses.dataclass(frozen=True)
class Ref:
    """Stands for the stored tensor with this key."""

    key: str


class Checkpoint:
    """Opening one checks its manifest, and that its files are there at their full sizes."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self.storage, self.folder, self.url = storage, folder, storage.url(folder)
        self.verified: set[Piece] = set()
        try:
            data = storage.read(self._path(MANIFEST), MAX_BYTES)
        except FileNotFoundError:
            raise Damaged(f"{MANIFEST} is missing") from None
        except ValueError as error:
            raise Damaged(f"{MANIFEST} is not valid: {error}") from None
        self.manifest = parse(data, self.url)
        check_sizes(storage, folder, self.manifest.files)

    def read(self, wanted: Mapping[str, Sequence[Box]]) -> dict[str, list[Tensor]]:
        """These boxes of these tensors, from only the slices that overlap them."""
        stored = self.manifest.tensors
        results = {key: [self._empty(key, box) for box in boxes] for key, boxes in wanted.items()}

        def fill(job: tuple[str, Slice]) -> None:
            key, part = job
            self._read_slice(key, part, zip(results[key], wanted[key], strict=True))

        self.storage.map(fill, [(key, p) for key in wanted for p in stored[key].slices], _THREADS)
        return results

    def value(self, tree: Any, as_it_lay: bool = False) -> Any:
        """An entry's tree, with whole tensors on the CPU. They are contiguous, unless asked."""
        keys = self.keys(tree)
        read = self.read({key: [Box.whole(self.manifest.tensors[key].shape)] for key in keys})
        tensors = {key: self.as_it_lay(key, t) if as_it_lay else t for key, (t,) in read.items()}
        return self.decode(tree, tensors.__getitem__, tensors.__getitem__)

    @staticmethod
    def outline(tree: Any) -> Any:
        """An entry's tree, with a `Ref` for each tensor and nothing read."""
        return decode(tree, Ref, lambda *_: None)

    def keys(self, tree: Any) -> list[str]:
        found: dict[str, None] = {}
        decode(tree, found.setdefault, lambda key, *_: found.setdefault(key))
        return list(found)

    @staticmethod
    def decode(tree: Any, tensor: Callable[[str], Any], data: Callable[[str], Tensor]) -> Any:
        """Decode a tree, given its tensors and the bytes of its NumPy arrays."""

        def array(key: str, dtype: np.dtype[Any], shape: list[int]) -> Any:
            return np.ndarray(shape, dtype, buffer=raw(data(key)))

        return decode(tree, tensor, array)

    def file(self, name: str) -> bytes:
        """One of the files that hold no tensors."""
        record = self.manifest.files[name]
        buffer = bytearray(record.head)
        self._read_piece(Piece(name, 0, record.head, record.checksum), memoryview(buffer))
        return bytes(buffer)

    def piece(self, piece: Piece) -> Tensor:
        """Its bytes."""
        data = torch.empty(piece.size, dtype=torch.uint8, device="cpu")
        self._read_piece(piece, raw(data))
        return data

    def as_it_lay(self, key: str, tensor: Tensor) -> Tensor:
        """A whole tensor in the memory order that it had: a product's last bits depend on that."""
        order = self.manifest.tensors[key].order
        if not order or sorted(order) != list(range(tensor.dim())):
            return tensor
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)

    def about(self, name: str) -> dict[str, Any]:
        """What an entry's object was when it was saved: its type, its arguments and the like."""
        return self.value(self.manifest.entries[name].about) or {}

    def metrics(self) -> bytes:
        """The rows in its own folder. history.py has them all."""
        return self.file(METRICS) if METRICS in self.manifest.files else b""

    def verify(self, pieces: Iterable[Piece] | None = None) -> None:
        """Check these pieces, or all of them, skipping any that were read already."""
        pieces = self.manifest.pieces() if pieces is None else pieces
        unread = [piece for piece in pieces if piece not in self.verified]
        self.storage.map(self._read_piece, unread, _THREADS)

    def _empty(self, key: str, box: Box) -> Tensor:
        return torch.empty(box.shape, dtype=DTYPES[self.manifest.tensors[key].dtype], device="cpu")

    def _read_slice(self, key: str, part: Slice, results: Iterable[tuple[Tensor, Box]]) -> None:
        """Into each of the results that it overlaps."""
        piece = self.manifest.tensors[key].piece(part)
        held = Box(tuple(part.start), tuple(part.shape))
        overlaps = [(result, box, box.overlap(held)) for result, box in results]
        targets = [(result[both.within(box)], both) for result, box, both in overlaps if both]
        if len(targets) == 1 and targets[0][1] == held and targets[0][0].is_contiguous():
            self._read_piece(piece, raw(targets[0][0]))  # straight into place
        elif targets:
            data = self._empty(key, held)
            self._read_piece(piece, raw(data))
            for target, common in targets:
                target.copy_(data[common.within(held)])

    def _read_piece(self, piece: Piece, buffer: memoryview | None = None) -> None:
        """Verify a piece, reading it into `buffer` if there is one."""
        if buffer is None:
            buffer = memoryview(bytearray(min(piece.size, _WINDOW)))
        digest, done = xxhash.xxh3_64(), 0
        while done < piece.size:
            window = buffer[: piece.size - done]
            try:
                count = self.storage.read_into(self._path(piece.file), piece.offset + done, window)
            except FileNotFoundError:
                if MANIFEST not in self.storage.list(self.folder):  # pruning takes that first
                    raise Pruned.at(self.url) from None
                raise Damaged(f"{piece.file} is missing") from None
            if count < len(window):
                raise Damaged(f"{piece.file} is cut short")
            digest.update(window)
            done += count
        if digest.hexdigest() != piece.checksum:
            end = piece.offset + piece.size
            raise Damaged(f"{piece.file} fails its checksum in bytes {piece.offset} to {end}")
        self.verified.add(piece)

    def _path(self, name: str) -> str:
        return f"{self.folder}/{name}".lstrip("/")


def check_sizes(storage: Storage, folder: str, files: Mapping[str, File]) -> None:
    by_folder = collections.defaultdict(list)
    for name in files:
        by_folder[name.rpartition("/")[0]].append(name)
    for inner, names in by_folder.items():
        found = storage.list(f"{folder}/{inner}".strip("/"))
        for name in names:
            size = found.get(name.rpartition("/")[2])
            if size is None:
                raise Damaged(f"{name} is missing")
            if size != files[name].size:
                raise Damaged(f"{name} has {size:,} bytes, not {files[name].size:,}")


def deferred_value(checkpoint: Checkpoint, tree: Any) -> Any:
    """Like `checkpoint.value`, with no tensor read yet. Tied tensors are one object."""

    def read(key: str) -> Tensor:
        return checkpoint.read({key: [Box.whole(checkpoint.manifest.tensors[key].shape)]})[key][0]

    @functools.cache
    def defer(key: str) -> Tensor:
        stored = checkpoint.manifest.tensors[key]
        return deferred(stored.shape, DTYPES[stored.dtype], functools.partial(read, key))

    return checkpoint.decode(tree, defer, read)
