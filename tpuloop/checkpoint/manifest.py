"""manifest.json. It is untrusted input, so all of it is checked before any is used."""

import collections
import json
import math
import re
from typing import Annotated, Any, NamedTuple

import pydantic
import xxhash
from pydantic import AfterValidator, Field

from tpuloop.checkpoint.encoding import DTYPES, decode
from tpuloop.errors import CheckpointError
from tpuloop.state import Progress

FORMAT = 2  # a checkpoint with no `earlier_metrics` is written as format 1
MANIFEST = "manifest.json"
METRICS = "metrics.jsonl"
SET_ASIDE = "SET_ASIDE"
MAX_BYTES = 128 * 2**20
_MAX_SIZE = 2**50


class Damaged(CheckpointError):
    """A checkpoint's files are not what was written."""


class Pruned(CheckpointError):
    """A checkpoint was deleted while it was being read."""

    @classmethod
    def at(cls, url: str) -> "Pruned":
        return cls(
            f"{url} was pruned by its run, or deleted, before it had been read. Try again for the "
            "newest. A milestone of checkpoint.keep_every_steps is never pruned."
        )


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def _inside_folder(name: str) -> str:
    if re.search(r"[\\\x00]", name) or {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"the path {name!r} leaves the checkpoint's folder")
    return name


Size = Annotated[int, Field(ge=0, le=_MAX_SIZE)]
Shape = Annotated[list[Size], Field(max_length=32)]
FileName = Annotated[str, Field(max_length=1024), AfterValidator(_inside_folder)]


class Piece(NamedTuple):
    """A run of bytes with a checksum. Every byte of every file is in exactly one."""

    file: str
    offset: int
    size: int
    checksum: str


class File(pydantic.BaseModel):
    """`checksum` covers the first `head` bytes: a tensor file's header, or all of any other."""

    size: Size
    head: Size
    checksum: str


class Slice(pydantic.BaseModel):
    """A box of a tensor, and where its bytes are."""

    start: Shape
    shape: Shape
    file: str
    offset: Size
    checksum: str


class StoredTensor(pydantic.BaseModel):
    dtype: str
    shape: Shape
    host: bool  # stays on the host when the run is on an accelerator, as Adam's step does
    order: Shape = []  # its dimensions as they lay in memory, if not in their own order
    sharded: bool = False
    sharding: str = ""  # in the words of the layout that wrote it
    slices: list[Slice]

    def piece(self, part: Slice) -> Piece:
        size = math.prod(part.shape) * DTYPES[self.dtype].itemsize
        return Piece(part.file, part.offset, size, part.checksum)


class Entry(pydantic.BaseModel):
    """One object's state: a single tree, or one for each rank."""

    trees: Annotated[list[Any], Field(min_length=1)]
    per_rank: bool = False
    # A tree too, which says what the object was, for the checks on resume. training/entries.py
    # writes its keys, and 0.2 also wrote "edits".
    about: Any = None


class Earlier(pydantic.BaseModel):
    """The rows of metrics that come before those in the checkpoint's own folder."""

    size: Size
    checksum: str


class Header(pydantic.BaseModel):
    """The part of a manifest that describes the run, and where it had got to."""

    step: Size
    samples: Annotated[int, Field(ge=0, lt=2**63)] = 0
    epoch: Size = 0
    total_steps: int | None = None
    dataset_length: int | None = None
    layout: str = ""
    environment: dict[str, str] = {}  # what else decides the last bits, such as library versions
    seconds: dict[str, float] = {}  # where the time has gone, over all launches
    config: dict[str, Any] = {}
    progress: Progress = Progress()
    differences: list[str] = []  # what earlier resumes have changed or found, in words
    origin: str | None = None  # the same in all checkpoints that descend from one run
    rules: int = 1  # those that the run began with
    next_batch: list[dict[str, str]] = []  # checksums, for each rank
    earlier_metrics: Earlier | None = None


class Manifest(Header):
    time: str
    launch: str | None = None  # the token of the launch that wrote it
    write_s: float | None = None  # how long its files took
    nan: dict[str, int] | None = None  # how many NaN each value holds, if it holds any
    entries: dict[str, Entry]
    tensors: dict[str, StoredTensor]
    files: dict[FileName, File]

    @property
    def lineage(self) -> str:
        """Its `origin`, or for a checkpoint from before 0.3 the one that its descendants get."""
        return self.origin or self.launch or self.time

    def pieces(self) -> list[Piece]:
        pieces = [Piece(name, 0, file.head, file.checksum) for name, file in self.files.items()]
        for tensor in self.tensors.values():
            pieces += map(tensor.piece, tensor.slices)
        return pieces

    def to_bytes(self) -> bytes:
        body = {"format": FORMAT if self.earlier_metrics else 1, **self.model_dump()}
        body.update(config=jsonable(body["config"]), progress=jsonable(body["progress"]))
        data = _canonical({**body, "checksum": checksum(_canonical(body))}) + b"\n"
        if len(data) > MAX_BYTES:
            raise CheckpointError(
                f"the state's non-tensor values are over the limit of {MAX_BYTES // 2**20} MiB: "
                "keep long lists in tensors or NumPy arrays"
            )
        return data


def parse(data: bytes, where: str) -> Manifest:
    try:
        body = json.loads(data)
        version = body["format"]
        if type(version) is int and version > FORMAT:
            raise CheckpointError(
                f"{where} has checkpoint format {version}, and this tpuloop reads up to format "
                f"{FORMAT}. Upgrade tpuloop."
            )
        if version not in (1, FORMAT) or body.pop("checksum") != checksum(_canonical(body)):
            raise ValueError("it does not match its own checksum")
        manifest = Manifest.model_validate(body)
        check(manifest)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))[:200]
        raise Damaged(f"{MANIFEST} is not valid: {place}: {problem['msg']}") from None
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError) as error:
        raise Damaged(f"{MANIFEST} is not valid: {str(error)[:200]}") from None
    return manifest


def check(manifest: Manifest) -> None:
    """Check every size against the files', so that a manifest cannot claim more than they hold."""
    for key, tensor in manifest.tensors.items():
        if tensor.dtype not in DTYPES:
            raise CheckpointError(f"{key} has the dtype {tensor.dtype}, which this torch lacks")
        if math.prod(max(size, 1) for size in tensor.shape) > _MAX_SIZE or not _is_tiled(tensor):
            raise ValueError(f"the slices of {key} do not make up its shape")

    ends = dict.fromkeys(manifest.files, 0)
    for piece in sorted(manifest.pieces()):
        if ends.get(piece.file) != piece.offset:
            raise ValueError(f"the slices in {piece.file} overlap or leave gaps")
        ends[piece.file] += piece.size
    if ends != {name: file.size for name, file in manifest.files.items()}:
        raise ValueError("the files' sizes do not match their slices")

    def check_array(key: str, dtype: Any, shape: list[int]) -> None:
        stored = manifest.tensors[key]
        sizes = all(type(size) is int and 0 <= size <= _MAX_SIZE for size in shape)
        if not sizes or len(shape) > 64 or stored.dtype != "uint8":
            raise ValueError(f"the array {key} has no valid shape")
        if stored.shape != [math.prod(shape) * dtype.itemsize]:
            raise ValueError(f"the array {key} does not match its bytes")

    for entry in manifest.entries.values():
        for tree in [*entry.trees, entry.about]:
            decode(tree, lambda key: manifest.tensors[key].dtype, check_array)


def jsonable(value: Any) -> Any:
    """Plain values as strict JSON holds them: keys, and floats that are not finite, become text."""
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [jsonable(item) for item in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def _is_tiled(tensor: StoredTensor) -> bool:
    """Whether the slices form a grid that covers the tensor exactly once."""
    if 0 in tensor.shape:
        return all(part.shape == tensor.shape for part in tensor.slices)
    cuts = collections.defaultdict(set)
    for part in tensor.slices:
        if not len(part.start) == len(part.shape) == len(tensor.shape):
            return False
        for dim, span in enumerate(zip(part.start, part.shape, strict=True)):
            cuts[dim].add(span)
    for dim, length in enumerate(tensor.shape):
        end = 0
        for start, size in sorted(cuts[dim]):
            if start != end or size == 0:
                return False
            end += size
        if end != length:
            return False
    corners = {tuple(part.start) for part in tensor.slices}
    return len(corners) == len(tensor.slices) == math.prod(map(len, cuts.values()))


def _canonical(body: Any) -> bytes:
    return json.dumps(body, separators=(",", ":"), allow_nan=False).encode()
