"""Lay host slices out as a safetensors file, without the copy that the library would make."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from tpuloop.checkpoint.deferred import loaded
from tpuloop.checkpoint.manifest import File, Slice, StoredTensor, checksum
from tpuloop.checkpoint.slices import HostSlice, raw

# By torch's names, since older versions lack some of the types.
_DTYPE_NAMES = {
    "complex64": "C64",
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint64": "U64",
    "uint32": "U32",
    "uint16": "U16",
    "uint8": "U8",
    "bool": "BOOL",
}


def describe(data: Tensor) -> dict[str, object] | None:
    """A tensor's type and shape as safetensors writes them, or None if it lacks the type."""
    name, shape = _DTYPE_NAMES.get(str(data.dtype).removeprefix("torch.")), list(data.shape)
    if name == "F4":  # torch counts the pairs, and safetensors the values
        return {"dtype": name, "shape": [*shape[:-1], 2 * shape[-1]]} if shape else None
    return {"dtype": name, "shape": shape} if name else None


class Container:
    def __init__(self, name: str, slices: Mapping[str, list[HostSlice]]) -> None:
        self.name = name
        self._parts = [(key, part) for key, parts in slices.items() for part in parts]
        self._parts.sort(key=lambda pair: -pair[1].data.element_size())  # keeps each aligned

        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        for key, (start, data) in self._parts:
            label = key + (str(list(start)) if any(start) else "")
            while label in header:
                label += "'"
            # Other types go as bytes: the manifest has the dtype.
            kind = describe(data) or {"dtype": "U8", "shape": [data.nbytes]}
            header[label] = {**kind, "data_offsets": [end, end + data.nbytes]}
            end += data.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._head = len(text).to_bytes(8, "little") + text

    def chunks(self) -> Sequence[bytes | memoryview]:
        return _Chunks(self._head, [part.data for _, part in self._parts])

    def index(self, tensors: Mapping[str, StoredTensor]) -> File:
        """Add each slice's place and checksum to `tensors`. Returns the record of this file."""
        offset = len(self._head)
        for key, (start, data) in self._parts:
            place = Slice(
                start=list(start),
                shape=list(data.shape),
                file=self.name,
                offset=offset,
                checksum=checksum(raw(data)),
            )
            tensors[key].slices.append(place)
            offset += data.nbytes
        return File(size=offset, head=len(self._head), checksum=checksum(self._head))


class _Chunks(Sequence[bytes | memoryview]):
    """A deferred tensor is loaded when its turn comes, and again if an upload is retried."""

    def __init__(self, head: bytes, tensors: list[Tensor]) -> None:
        self._items = [head, *tensors]
        self.nbytes = len(head) + sum(tensor.nbytes for tensor in tensors)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[bytes | memoryview]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: Any) -> Any:
        item = self._items[number]
        return raw(loaded(item).contiguous()) if isinstance(item, Tensor) else item
