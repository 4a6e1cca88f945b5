"""Lay host slices out as a safetensors file, without the copy that the library would make."""

import json
from collections.abc import Mapping

import torch

from tpuloop.checkpoint.manifest import File, Slice, StoredTensor, checksum
from tpuloop.checkpoint.slices import HostSlice, raw

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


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
            known = data.dtype in _DTYPE_NAMES  # others go as bytes: the manifest has the dtype
            header[label] = {
                "dtype": _DTYPE_NAMES[data.dtype] if known else "U8",
                "shape": list(data.shape) if known else [data.nbytes],
                "data_offsets": [end, end + data.nbytes],
            }
            end += data.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._head = len(text).to_bytes(8, "little") + text

    def chunks(self) -> list[bytes | memoryview]:
        return [self._head, *(raw(part.data) for _, part in self._parts)]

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
