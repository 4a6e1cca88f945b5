"""A dataset of chats, in which only the answers are scored."""

import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tpuloop.data import Composed, packs_of
from tpuloop.data.batches import UNSCORED
from tpuloop.data.feed import Feed
from tpuloop.data.order import sample_indices
from tpuloop.data.padding import PadCollate
from tpuloop.errors import BadArgument, ConfigError, some
from tpuloop.hf import HUB
from tpuloop.hf.chats.cache import TOKEN, tokenized
from tpuloop.hf.chats.files import source_of
from tpuloop.process import say
from tpuloop.state import is_overridden

_BOUND = r"\s*(-?\d[\d_]*%?)?\s*"
_SPLIT = re.compile(rf"\s*([\w.]+)(?:\[{_BOUND}:{_BOUND}\])?\s*")
_PREVIEWED_BATCHES = 1000
_SHOWN = 300  # characters, at each end of a long stretch of text


class Chats(Composed):
    """Samples of `input_ids` and `labels`, or of a `chosen` and a `rejected` pair of those.

    `source` is a file, a list of rows or a `datasets` dataset. `tokenizer` is one, or its name.
    A sample of over `length` tokens is refused, unless `too_long` is "drop" or "cut". `split`
    takes some of the rows, as "train[:95%]" does in `datasets`.
    """

    def __init__(
        self,
        source: Any,
        tokenizer: Any,
        length: int,
        too_long: str = "refuse",
        split: str | None = None,
    ) -> None:
        if not isinstance(length, int | np.integer) or length < 2:
            raise BadArgument(f"Chats' length should be a whole number from 2 on, not {length!r}")
        if too_long not in ("refuse", "drop", "cut"):
            raise BadArgument(f"Chats' too_long should be refuse, drop or cut, not {too_long!r}")
        source, slices = _parse_split(source, "train" if split is None else split)
        rows = source_of(source)
        self.datasets, self.length, self.tokenizer = [], int(length), _tokenizer(tokenizer)
        self._name = rows.name + (f" {split}" if split else "")
        self._file, records = tokenized(rows, self.tokenizer)

        # These have a row for each sample, with one column, or two for chosen and rejected.
        sides = 2 if records["rejected"].any() else 1
        ends = np.cumsum(records["length"], dtype=np.int64).reshape(-1, sides)
        chosen = _chosen(records["row"][::sides], slices)
        if not len(chosen):
            count = records["row"][-1] + 1
            raise BadArgument(f"the split {split} has none of the {count:,} rows of {rows.name}")
        records = records.reshape(-1, sides)
        lengths = records["length"][chosen]
        self._tokens = int(lengths.sum(dtype=np.int64))  # before any are dropped or cut
        if (long := lengths.max(1) > length).any():
            kept = self._fit(records[chosen[long]], too_long, rows.name)
            chosen = np.delete(chosen, np.flatnonzero(long)[~kept])
            if not len(chosen):
                raise BadArgument(f"no answer in {self._name} fits in {length:,} tokens")
            lengths = records["length"][chosen]
        self._starts, self._lengths = ends[chosen] - lengths, np.minimum(lengths, length)
        whole = lengths.max(1) <= length
        self._scored = int(records["scored"][chosen[whole]].sum(dtype=np.int64))
        self._cut = np.flatnonzero(~whole).tolist()
        self.has_pairs = sides == 2
        self.token_counts = self._lengths.max(1)  # Pack reads them

    def _fit(self, long: np.ndarray, too_long: str, name: str) -> np.ndarray:
        """Which of the samples that are too long are kept."""
        if too_long == "refuse":
            first, longest = long[0], long["length"].max()
            raise BadArgument(
                f"{name}, {'line' if first['is_line'][0] else 'row'} {first['number'][0]}: its "
                f"{first['length'].max():,} tokens do not fit in {self.length:,}. In all, "
                f"{len(long):,} do not, and the longest has {longest:,}. Raise the length, or set "
                "too_long to drop or cut."
            )
        kept = (long["prompt"].max(1) < self.length) & (too_long == "cut")
        cut, dropped = kept.sum(), len(kept) - kept.sum()
        why = " whose answers start later" if too_long == "cut" else ""
        done = [f"cut {cut:,}"] * bool(cut) + [f"dropped {dropped:,}{why}"] * bool(dropped)
        say(f"Of the samples over {self.length:,} tokens in {self._name}: {', and '.join(done)}.")
        return kept

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sides = [
            {
                "input_ids": np.where(tokens < 0, ~tokens, tokens).tolist(),
                "labels": np.where(tokens < 0, UNSCORED, tokens).tolist(),
            }
            for tokens in self._read(index)
        ]
        return sides[0] if len(sides) == 1 else {"chosen": sides[0], "rejected": sides[1]}

    def _read(self, index: int) -> list[np.ndarray]:
        """The file is not mapped, so that it takes no memory and a worker's copy is small."""
        pairs = zip(self._starts[index].tolist(), self._lengths[index].tolist(), strict=True)
        return [np.fromfile(self._file, TOKEN, n, offset=at * TOKEN.itemsize) for at, n in pairs]

    def __repr__(self) -> str:
        what = "pairs" if self.has_pairs else "samples"
        return f"Chats: {len(self):,} {what} of {self._lengths.sum():,} tokens, from {self._name}"

    def check_feed(self, feed: Feed) -> None:
        """Refuse now what would fail at some batch."""
        counts = self.token_counts
        if self.has_pairs and not is_overridden(feed.options.engine, "loss", "update"):
            raise ConfigError(
                f"{feed.name} has chosen and rejected answers, which need a loss of their own, as "
                "in examples/dpo.py. To train on only the chosen ones, make those the rows' "
                "completions."
            )
        if isinstance(feed.collate, PadCollate):
            feed.collate.length_for(int(counts.max()))
        elif feed.collate is None and _rows(feed) > 1 and counts.min() < counts.max():
            raise ConfigError(
                f"the chats of {feed.name} have different lengths. Set data.collate to a "
                "tpuloop.PadCollate, or put them in a tpuloop.Pack."
            )

    def preview(self, filled: float | None) -> list[str]:
        """What a new run prints. `filled` is the share of a batch that is not padding, if known."""
        kept = int(self._lengths.sum(dtype=np.int64))
        scored = self._scored + sum((t >= 0).sum() for n in self._cut for t in self._read(n))
        shares = f"{scored / kept:.1%} of the tokens are scored, and {1 - kept / self._tokens:.1%} "
        shares += "were cut or dropped."
        if filled is not None:
            shares += f" Padding is {1 - filled:.1%} of a batch."
        samples = [f"  {self._marked(tokens)}" for tokens in self._read(0)]
        return [shares, "The first sample, with «scored text» marked:", *samples]

    def filled(self, feed: Feed) -> float | None:
        """The share of a batch that is not padding, where lengths alone tell it."""
        if pack := next((each for each in packs_of(feed.dataset) if each.dataset is self), None):
            return pack.filled
        if feed.dataset is not self or not isinstance(feed.collate, PadCollate):
            return None
        config, rows = feed.options.config, _rows(feed)
        positions = np.arange(rows * _PREVIEWED_BATCHES, dtype=np.uint64)
        order = sample_indices(positions, len(self), config.seed, config.data.shuffle)
        return feed.collate.filled(self.token_counts[order].reshape(-1, rows))

    def _marked(self, tokens: np.ndarray) -> str:
        parts = []
        for is_scored, run in itertools.groupby(tokens.tolist(), lambda token: token >= 0):
            text = self.tokenizer.decode([token if is_scored else ~token for token in run])
            if len(text) > 3 * _SHOWN:
                text = f"{text[:_SHOWN]} [...] {text[-_SHOWN:]}"
            text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
            parts.append(f"«{text}»" if is_scored else text)
        return "".join(parts)

    def save_extras(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)


def _rows(feed: Feed) -> int:
    """Of one rank's micro-batch."""
    config = feed.options.config
    return config.data.batch_size // config.train.accumulate // feed.options.group.size


def _tokenizer(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        from transformers import AutoTokenizer

        name, revision = os.path.expanduser(given), None
        if name.startswith(HUB):
            name, _, revision = name.removeprefix(HUB).partition("@")
        try:
            given = AutoTokenizer.from_pretrained(name, revision=revision or None)
        except (OSError, ValueError) as error:
            raise BadArgument(f"Chats cannot load the tokenizer {name}: {error}") from None
    if not hasattr(given, "backend_tokenizer"):  # the others cannot tell a token's characters
        raise BadArgument(
            "Chats' tokenizer should be the name of one, or one of Transformers' that has a "
            f"tokenizer.json, not {type(given).__name__}"
        )
    return given


def _parse_split(source: Any, split: Any) -> tuple[Any, list[tuple[str | None, str | None]]]:
    """The source with that name, and the bounds of each slice."""
    parts = [_SPLIT.fullmatch(part) for part in str(split).split("+")]
    matches = [part for part in parts if part]
    names = {match[1] for match in matches}
    if len(matches) < len(parts) or len(names) > 1:
        raise BadArgument(f"Chats' split should be like train[:95%] or train[-100:], not {split!r}")
    offered = source if isinstance(source, Mapping) else {"train": source}
    if (name := names.pop()) not in offered:
        raise BadArgument(f"Chats' source has no split {name}, only {some(offered)}")
    return offered[name], [(match[2], match[3]) for match in matches]


def _chosen(rows: np.ndarray, slices: list[tuple[str | None, str | None]]) -> np.ndarray:
    """The samples of some rows, so that no chat is partly in one split and partly in another."""
    count = int(rows[-1]) + 1

    def place(bound: str | None) -> int | None:
        if bound and bound.endswith("%"):
            if abs(percent := int(bound[:-1])) > 100:
                raise BadArgument(f"Chats' split cannot have {bound} of the rows")
            return round(percent * count / 100)
        return int(bound) if bound else None

    ranges = [range(count)[place(start) : place(stop)] for start, stop in slices]
    bounds = [np.searchsorted(rows, [each.start, each.stop]) for each in ranges]
    return np.concatenate([np.arange(*pair, dtype=np.int32) for pair in bounds])
