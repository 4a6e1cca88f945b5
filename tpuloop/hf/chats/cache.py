"""Tokenize a source once, and keep the tokens on disk."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
import transformers
import xxhash
from tqdm import tqdm

from tpuloop.errors import BadArgument
from tpuloop.hf.chats import rows
from tpuloop.hf.chats.files import Source, Unreadable
from tpuloop.hf.chats.template import Template, Text
from tpuloop.process import cache_home

# One for each sample. `row` counts from 0, `number` names the row in a message, and `prompt` is
# the place of the first scored token. A preference row has two, of which the second is `rejected`.
RECORD = np.dtype(
    [(name, "<i4") for name in ("row", "number", "length", "prompt", "scored")]
    + [("rejected", "?"), ("is_line", "?")]
)
TOKEN = np.dtype("<i4")  # the id if it is scored, or else ~id
_BATCH = 256  # texts
_MOST_PROBLEMS = 10


def tokenized(source: Source, tokenizer: Any) -> tuple[Path, np.ndarray]:
    """The file of all tokens, and the samples' records."""
    home = cache_home("chats")
    digest = source.digest()
    stem = home.absolute() / _key(digest, tokenizer)
    tokens, index, partial = (stem.with_suffix(each) for each in (".tokens", ".index", ".partial"))
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(stem.with_suffix(".lock")):  # one rank works, and the others wait
            if (records := _whole(tokens, index)) is not None:
                return tokens, records
            index.unlink(missing_ok=True)
            try:
                with tokens.open("wb") as token_file, partial.open("wb") as index_file:
                    _write(source, tokenizer, token_file, index_file)
                if source.digest() != digest:
                    raise BadArgument(f"{source.name} changed while it was read")
            except BaseException:
                tokens.unlink(missing_ok=True)
                partial.unlink(missing_ok=True)
                raise
            return tokens, np.memmap(partial.replace(index), RECORD, "r")
    except OSError as error:
        raise BadArgument(
            f"Chats cannot keep its tokens in {home}: {error.strerror}. Set XDG_CACHE_HOME to "
            "another folder."
        ) from None


def _key(digest: str, tokenizer: Any) -> str:
    """Of all that the tokens depend on, this code included."""
    tokenizer("")  # which clears the padding and truncation that an earlier call has left set
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    settings = tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens
    facts = repr((digest, code, settings, transformers.__version__))
    return xxhash.xxh3_128_hexdigest((facts + tokenizer.backend_tokenizer.to_str()).encode())


def _whole(tokens: Path, index: Path) -> np.ndarray | None:
    """The records, unless a file is missing or cut short."""
    try:
        records, size = np.memmap(index, RECORD, "r"), tokens.stat().st_size
    except (FileNotFoundError, ValueError):
        return None
    return records if records["length"].sum(dtype=np.int64) * TOKEN.itemsize == size else None


def _write(source: Source, tokenizer: Any, tokens: IO[bytes], index: IO[bytes]) -> None:
    texts = _texts(source, tokenizer)
    while batch := list(itertools.islice(texts, _BATCH)):
        records = []
        for is_plain, group in itertools.groupby(batch, lambda each: each[-1].is_plain):
            samples = list(group)
            encoded = tokenizer(
                [text.text for *_, text in samples],
                add_special_tokens=is_plain,
                return_offsets_mapping=True,
                verbose=False,
            )
            for (row, number, rejected, text), ids, offsets in zip(
                samples, encoded["input_ids"], encoded["offset_mapping"], strict=True
            ):
                scored, own = _scored(text, offsets), np.array(ids, TOKEN)
                tokens.write(np.where(scored, own, ~own).tobytes())
                facts = len(own), scored.argmax(), scored.sum()
                records.append((row, number, *facts, rejected, source.unit == "line"))
        index.write(np.array(records, RECORD).tobytes())
    if not index.tell():
        raise BadArgument(f"there are no rows in {source.name}")
    for file in (tokens, index):
        file.flush()
        os.fsync(file.fileno())


def _scored(text: Text, offsets: list[tuple[int, int]]) -> np.ndarray:
    """A token is scored if any of its characters is."""
    starts, ends = np.fromiter(itertools.chain.from_iterable(offsets), np.int64).reshape(-1, 2).T
    starts = np.minimum(starts, ends - 1)  # some tokenizers give a space no width
    return np.any([(ends > first) & (starts < last) for first, last in text.scored], axis=0)


def _texts(source: Source, tokenizer: Any) -> Iterator[tuple[int, int, bool, Text]]:
    """Each with its row's place and number, and whether it is a rejected answer."""
    try:
        template = Template(tokenizer)
    except rows.BadRow as error:
        raise BadArgument(str(error)) from None
    problems: list[str] = []
    has_pairs: bool | None = None  # as the first good row has
    with tqdm(source, f"Tokenizing {source.name}", unit=" rows", delay=3, mininterval=1) as bar:
        for place, (number, row) in enumerate(bar):
            try:
                texts, is_pair = _texts_of(row, template)
                if has_pairs is None:
                    has_pairs = is_pair
                if is_pair != has_pairs:
                    raise rows.BadRow("either all rows or none should have chosen and rejected")
            except rows.BadRow as error:
                problems.append(f"{source.name}, {source.unit} {number}: {error}")
                if len(problems) == _MOST_PROBLEMS:
                    problems.append("The rows after that were not checked.")
                    break
            if not problems:
                yield from ((place, number, is_pair and n == 1, t) for n, t in enumerate(texts))
    if problems:
        raise BadArgument("\n".join(problems))


def _texts_of(row: Any, template: Template) -> tuple[list[Text], bool]:
    if isinstance(row, Unreadable):
        raise rows.BadRow(row.why)
    chats = rows.parse(row)
    if isinstance(chats, str):
        texts, is_pair = [template.plain(chats)], False
    else:
        texts, is_pair = [text for chat in chats for text in template.texts(chat)], len(chats) == 2
    if is_pair and len(texts) > 2:
        raise rows.BadRow("this template needs chosen and rejected to differ in only one answer")
    try:
        "".join(text.text for text in texts).encode()
    except UnicodeEncodeError as error:
        raise rows.BadRow(f"it has half a character, {error.object[error.start]!a}") from None
    return texts, is_pair
