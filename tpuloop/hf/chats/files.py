"""Read the rows of a file, a list or a `datasets` dataset, one at a time."""

import csv
import dataclasses
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import fsspec
import xxhash

from tpuloop.errors import BadArgument

Rows = Iterator[tuple[int, Any]]  # each with the number by which a message names it

_BLOCK = 2**20  # bytes
_BATCH = 256  # rows


class Source:
    """Rows that are in memory, or that `datasets` holds."""

    name, unit = "the chats", "row"

    def __init__(self, rows: Any) -> None:
        self._rows = rows

    def __iter__(self) -> Rows:
        is_arrow = hasattr(self._rows, "features")
        return enumerate(map(_without_nulls, self._rows) if is_arrow else self._rows, 1)

    def digest(self) -> str:
        """Of the contents, since names, dates and fingerprints can stay while those change."""
        total = xxhash.xxh3_128()
        for part in self._contents():
            total.update(part)
        return total.hexdigest()

    def _contents(self) -> Iterable[Any]:
        layout = getattr(self._rows, "format", {})
        if layout and layout["type"] is None:  # a plain dataset, whose rows need no decoding
            yield repr((self._rows.features, sorted(layout["columns"]))).encode()
            for table in self._rows.with_format("arrow").iter(16 * _BATCH):
                yield from (batch.serialize() for batch in table.to_batches())
        else:
            yield from (json.dumps(row, default=repr).encode() for row in self._rows)


class File(Source):
    """A local file, or one in a bucket. It may be compressed."""

    def __init__(self, path: str) -> None:
        self.name, self._path = path, os.path.expanduser(path)
        compressed = fsspec.utils.infer_compression(path)
        self._suffix = os.path.splitext(os.path.splitext(path)[0] if compressed else path)[
            1
        ].lower()
        if self._suffix not in _READERS:
            raise BadArgument(f"Chats reads files that end in {', '.join(_READERS)}, not {path!r}")

    def __iter__(self) -> Rows:
        number = 0
        try:
            with fsspec.open(self._path, compression="infer") as file:
                self.unit, rows = _READERS[self._suffix](file)
                for number, row in rows:
                    yield number, row
        except UnicodeDecodeError as error:
            raise BadArgument(f"{self.name} is not in UTF-8. Save it so. ({error})") from None
        except ImportError as error:
            raise BadArgument(f"reading {self.name} needs: pip install {error.name}") from None
        except Exception as error:  # the parsers' errors share no base class
            where = f" after {self.unit} {number:,}" if number else ""
            raise BadArgument(f"{self.name} cannot be read{where}: {error}") from None

    def _contents(self) -> Iterable[Any]:
        yield self._suffix.encode()
        try:
            with fsspec.open(self._path) as file:
                yield from iter(lambda: file.read(_BLOCK), b"")
        except (OSError, ImportError, ValueError) as error:
            why = "there is no such file" if isinstance(error, FileNotFoundError) else error
            raise BadArgument(f"Chats cannot read {self.name}: {why}") from None


def source_of(source: Any) -> Source:
    if isinstance(source, str | os.PathLike):
        return File(os.fspath(source))
    if isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike):
        raise BadArgument("Chats takes one file. For several, put a Chats for each in a Mix.")
    if isinstance(source, list | tuple) or (
        hasattr(source, "features") and hasattr(source, "__len__")
    ):
        return Source(source)
    raise BadArgument(
        "Chats' source should be a file, a list of rows or a `datasets` dataset that is not "
        f"streamed, not {type(source).__name__}"
    )


@dataclasses.dataclass
class Unreadable:
    """Stands for a bad row, so that the rows after it are still checked."""

    why: str


def _json(file: IO[bytes]) -> tuple[str, Rows]:
    """Either suffix is in use for an array of rows, and for a row on each line."""
    text = io.TextIOWrapper(file, "utf-8-sig")
    is_array = text.read(4096).lstrip().startswith("[")
    text.seek(0)
    if not is_array:
        return "line", ((n, _parsed(line)) for n, line in enumerate(text, 1) if line.strip())
    import ijson

    blocks = (block.encode() for block in iter(lambda: text.read(2**16), ""))
    return "row", enumerate(ijson.items(ijson.from_iter(blocks), "item", use_float=True), 1)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        return Unreadable(f"it is not a whole JSON value: {error.msg}, at column {error.pos + 1}")


def _table(file: IO[bytes]) -> Rows:
    """Rows are numbered as in a spreadsheet, where the header is the first."""
    csv.field_size_limit(2**31 - 1)
    text = io.TextIOWrapper(file, "utf-8-sig")
    # The header tells how cells are parted. The rows could not, since chats are full of commas.
    header = next((line for line in iter(text.readline, "") if line.strip()), "")
    mark = ";" if ";" in header and "," not in header else ","
    text.seek(0)
    reader = csv.reader(text, delimiter=mark, skipinitialspace=f"{mark} " in header, strict=True)
    numbered = enumerate(reader, 1)
    rows = ((number, cells) for number, cells in numbered if "".join(cells).strip())
    _, names = next(rows, (0, list[str]()))
    named = [name.strip().lower() for name in names if name.strip()]
    if len(named) == 1 and named != ["text"]:
        raise ValueError(f"its header has one column, {names}. Save it with commas between cells")
    if len(set(named)) < len(named):
        raise ValueError(f"two of its columns have one name: {names}")
    for number, cells in rows:
        if len(cells) == len(names):
            yield number, dict(zip(names, cells, strict=True))
        else:
            why = f"it has {len(cells)} cells, and the header is {names}"
            yield number, Unreadable(why)


def _parquet(file: IO[bytes]) -> tuple[str, Rows]:
    import pyarrow.parquet

    reader = pyarrow.parquet.ParquetFile(file, buffer_size=_BLOCK, pre_buffer=False)
    rows = (row for batch in reader.iter_batches(_BATCH) for row in batch.to_pylist())
    return "row", enumerate(map(_without_nulls, rows), 1)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


_READERS: dict[str, Any] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".parquet": _parquet,
    ".csv": lambda file: ("row", _table(file)),
}
