"""Pair the tensors in a file with a model's, by their names."""

import collections
import fnmatch
import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from tpuloop.checkpoint.deferred import loaded
from tpuloop.errors import ConfigError, did_you_mean, some
from tpuloop.weights import files

# What torch.compile, FSDP and activation checkpointing put anywhere in a name.
_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|orig_module|(fsdp|checkpoint)_wrapped_module)\.")


class Match:
    """`aliases` has the name in the file of each tensor in `own` that the file should have."""

    def __init__(
        self,
        location: str,
        values: files.Values,
        own: Mapping[str, Tensor],
        aliases: Mapping[str, str],
        prefix: str,
        skip: list[str],
    ) -> None:
        self.location, self.values, self.own, self.aliases = location, values, own, aliases
        self.skipped = _skipped({name: aliases.get(name, name) for name in own}, skip)
        self.source, self.clashes = _unwrapped(values, prefix)
        known = set(aliases.values())
        self.chosen = _chosen(values, prefix, known, location) if prefix else list(self.source)
        wanted = {name: alias for name, alias in aliases.items() if name not in self.skipped}
        self.strip, self.add = _prefixes(self.chosen, set(wanted.values()))
        offered = {
            self.add + name.removeprefix(self.strip): tensor
            for name, tensor in self.source.items()
            if name.startswith(self.strip)
        }
        self.taken = {name: offered[alias] for name, alias in wanted.items() if alias in offered}
        covered = {id(own[name]) for name in [*self.taken, *self.skipped]}  # a tie needs one name
        self.absent = [name for name in aliases if id(own[name]) not in covered]
        self.missing = [name for name in self.absent if "num_batches_tracked" not in name]
        self.unexpected = [name for name in offered if name not in known]

    def check(self) -> None:
        way_out = "To start those afresh, as for a new head, list them under init_skip."
        reshaped = [
            f"{name} is {list(tensor.shape)} there and {list(self.own[name].shape)} here"
            for name, tensor in self.taken.items()
            if tensor.shape != self.own[name].shape
        ]
        if reshaped:
            problem = f"has other shapes: {some(reshaped)}."
        elif self.missing:
            problem = f"lacks {some(dict.fromkeys(self.aliases[name] for name in self.missing))}."
            if self.unexpected:
                problem += f" It has {some(self.unexpected)}, which the model does not."
        else:
            return
        raise ConfigError(f"init_from: {self.location} {problem} {way_out}")


def _unwrapped(values: files.Values, prefix: str) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors by their names without wrappers, and the names that lose to another."""
    tensors = [(name, value) for name, value in values if isinstance(value, Tensor)]
    tensors.sort(key=lambda pair: is_under(pair[0], prefix))  # the last of a name wins
    source = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors}
    return source, [name for name, t in tensors if not same(t, source[_WRAPPERS.sub("", name)])]


def is_under(name: str, prefix: str) -> bool:
    return any(each.startswith(f"{prefix}.") for each in (name, _WRAPPERS.sub("", name)))


def _chosen(values: files.Values, prefix: str, own: Collection[str], location: str) -> list[str]:
    """The names that init_prefix picks. Some must be of use to the model."""
    names = [name for name, value in values if isinstance(value, Tensor)]
    chosen = [_WRAPPERS.sub("", name) for name in names if is_under(name, prefix)]
    if not chosen:
        known = dict.fromkeys(head[:-1] for name in names for head, _ in _splits(name)[1:])
        tops = [head for head in known if "." not in head]
        raise ConfigError(
            f"init_prefix: no tensor in {location} is under {prefix!r}."
            f"{did_you_mean(prefix, known)} Leave it out, or choose from: {some(tops, 10)}"
        )
    if not _votes(chosen, own):
        raise ConfigError(
            f"init_prefix: under {prefix!r}, {location} has {some(chosen)}, and the model has "
            "none of those. Choose another prefix, or leave it out."
        )
    return chosen


def same(tensor: Tensor, other: Tensor) -> bool:
    """Whether it has the other's values, by their bits, so that NaN equals NaN."""
    if tensor is other or tensor.shape != other.shape:
        return tensor is other
    copies = (
        torch.empty(other.shape, dtype=other.dtype).copy_(loaded(t).detach())
        for t in (tensor, other)
    )
    return torch.equal(*(copy.view(-1).view(torch.uint8) for copy in copies))


def _skipped(names: Mapping[str, str], patterns: list[str]) -> set[str]:
    """A pattern is a tensor's name, a module's name, or a glob."""
    skipped: set[str] = set()
    for pattern in patterns:
        found = {
            name
            for name, alias in names.items()
            if any(fnmatch.fnmatch(n, p) for n in (name, alias) for p in (pattern, f"{pattern}.*"))
        }
        if not found:
            modules = {name.rpartition(".")[0] for name in names}
            hint = did_you_mean(pattern, {*names, *modules})
            raise ConfigError(f"init_skip: the model has no {pattern}.{hint}")
        skipped |= found
    return skipped


def _votes(names: Collection[str], own: Collection[str]) -> Mapping[tuple[str, str], int]:
    """How many names match, for each prefix to take off and prefix to put on."""
    endings = collections.defaultdict(list)
    for name in own:
        for prefix, rest in _splits(name):
            endings[rest].append(prefix)
    votes = collections.Counter[tuple[str, str]]()
    for name in names:
        for strip, rest in _splits(name):
            for add in endings.get(rest, ()):
                # If both prefixes end alike, a shorter pair says the same.
                if not strip or strip.split(".")[-2:] != add.split(".")[-2:]:
                    votes[strip, add] += 1
    return votes


def _prefixes(names: Collection[str], own: Collection[str]) -> tuple[str, str]:
    """What to take off the source's names, and what to put on, so that most names match."""
    votes = _votes(names, own)
    most = max(votes.values(), default=0)
    best = [pair for pair, count in votes.items() if count == most]
    best = [pair for pair in best if "[" not in pair[0]] or best  # a list is the last resort
    if not best or ("", "") in best:
        return "", ""
    if len(best) > 1:
        choices = some(sorted({strip or add for strip, add in best}))
        raise ConfigError(
            f"init_from fits the model equally well at each of {choices}. If the file holds "
            "several models, set init_prefix to the one that you want."
        )
    return best[0]


def _splits(name: str) -> list[tuple[str, str]]:
    """Each way to cut a dotted name into a prefix and a rest."""
    cuts = [0, *(match.end() for match in re.finditer(r"\.", name))]
    return [(name[:cut], name[cut:]) for cut in cuts]
