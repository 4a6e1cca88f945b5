"""`init_from`: put weights from elsewhere into a model that has just been built."""

import collections
import fnmatch
import os
import re
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from tpuloop.checkpoint.load import read_from
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.run_folder import RunFolder
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.config.schema import Config
from tpuloop.errors import ConfigError, did_you_mean, some
from tpuloop.weights import files

# What torch.compile, FSDP and activation checkpointing put anywhere in a name.
_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|orig_module|(fsdp|checkpoint)_wrapped_module)\.")


def init_from(model: nn.Module, config: Config, say: Callable[[str], None]) -> None:
    location, prefix = str(config.init_from), (config.init_prefix or "").rstrip(".")
    values = _read(location, prefix)
    state = state_of(model)
    own = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    skipped = _skipped(own, config.init_skip)
    source, clashes = _unwrapped(values, prefix)
    chosen = _chosen(values, prefix, own, location) if prefix else source
    strip, add = _prefixes(chosen, own.keys() - skipped)
    offered = {
        add + name.removeprefix(strip): t for name, t in source.items() if name.startswith(strip)
    }
    taken = {name: offered[name] for name in own if name in offered and name not in skipped}

    way_out = "To start those afresh, as for a new head, list them under init_skip."
    reshaped = [
        f"{name} is {list(tensor.shape)} there and {list(own[name].shape)} here"
        for name, tensor in taken.items()
        if tensor.shape != own[name].shape
    ]
    if reshaped:
        raise ConfigError(f"init_from: {location} has other shapes: {some(reshaped)}. {way_out}")
    covered = {id(own[name]) for name in [*taken, *skipped]}  # a tied tensor needs only one name
    absent = [name for name, tensor in own.items() if id(tensor) not in covered]
    unexpected = [name for name in offered if name not in own]
    if missing := [name for name in absent if "num_batches_tracked" not in name]:
        spare = f" It has {some(unexpected)}, which the model does not." if unexpected else ""
        raise ConfigError(f"init_from: {location} lacks {some(missing)}.{spare} {way_out}")

    with torch.no_grad():
        for name, tensor in taken.items():
            own[name].copy_(tensor)
    now = state_of(model)
    if any(now[name] is not own[name] and not _same(now[name], own[name]) for name in taken):
        model.load_state_dict(state)  # state_dict() gave copies, as get_extra_state may

    renamed = f" (names with {strip!r} in place of {add!r})" if strip != add else ""
    say(f"Loaded {len(taken)} tensors from {location}{renamed}")
    last = {id(own[name]): name for name in taken}  # of tied names, the one that was copied last
    loaded = {strip + name.removeprefix(add) for name in taken}
    notes = {
        "Started afresh, as init_skip asks": [n for n in sorted(skipped) if id(own[n]) not in last],
        "Loaded in spite of init_skip, through a tie": [n for n in skipped if id(own[n]) in last],
        "Loaded, though outside init_prefix": sorted(loaded.difference(chosen)),
        "Loaded with a loss of precision": [
            f"{name} ({taken[name].dtype} to {own[name].dtype})"
            for name in last.values()
            if taken[name].dtype != own[name].dtype and not _same(own[name], taken[name])
        ],
        "Not in the file, and left as built": absent,
        "Unexpected, and not loaded": unexpected,
        f"Outside {strip!r}, and not loaded": [n for n in source if not n.startswith(strip)],
        "Tied here but different there, and not loaded": [
            f"{name} (tied to {winner})"
            for name in taken
            if (winner := last[id(own[name])]) != name and not _same(taken[name], taken[winner])
        ],
        "Named like another tensor, and not loaded": clashes,
        "Not plain tensors, and not loaded": _unreadable([*values, *files.flatten(state)]),
    }
    for what, names in notes.items():
        if names:
            say(f"  {what}: {some(names)}")


def _read(location: str, prefix: str) -> files.Values:
    def model_of(checkpoint: Checkpoint) -> files.Values:
        entries = checkpoint.manifest.entries
        if "model" not in entries:
            raise ConfigError(f"init_from: {checkpoint.url} has {some(entries)}, but no model")
        weights = checkpoint.value(entries["model"].trees[0])
        values = list(files.flatten(weights))
        if prefix not in entries or any(_is_under(name, prefix) for name, _ in values):
            return values
        if prefix != "model":
            raise ConfigError(
                f"init_prefix: init_from takes only the model of a run. To start from {prefix}, "
                f"use the folder from: tpuloop export {location} OUT --weights {prefix}"
            )
        return list(files.flatten(weights, prefix))

    folder = RunFolder(location)
    if not os.path.isfile(folder.url) and folder.contents().has_saved:
        return read_from(location, "latest", model_of)
    return files.read(folder.url)


def _unwrapped(values: files.Values, prefix: str) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors by their names without wrappers, and the names that lose to another."""
    tensors = [(name, value) for name, value in values if isinstance(value, Tensor)]
    tensors.sort(key=lambda pair: _is_under(pair[0], prefix))  # the last of a name wins
    source = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors}
    return source, [name for name, t in tensors if not _same(t, source[_WRAPPERS.sub("", name)])]


def _is_under(name: str, prefix: str) -> bool:
    return any(each.startswith(f"{prefix}.") for each in (name, _WRAPPERS.sub("", name)))


def _chosen(values: files.Values, prefix: str, own: Collection[str], location: str) -> list[str]:
    """The names that init_prefix picks. Some must be of use to the model."""
    names = [name for name, value in values if isinstance(value, Tensor)]
    chosen = [_WRAPPERS.sub("", name) for name in names if _is_under(name, prefix)]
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


def _unreadable(values: files.Values) -> list[str]:
    """Objects with tensors in them, and extra state that is not one tensor."""
    found = []
    for name, value in values:
        module, extra, rest = name.partition("_extra_state")
        if extra and (rest or not isinstance(value, Tensor)):
            found.append(module + extra)
        elif files.holds_tensors(value) and not isinstance(value, Tensor):
            found.append(name)
    return list(dict.fromkeys(found))


def _same(tensor: Tensor, other: Tensor) -> bool:
    """Whether it has the other's values, by their bits, so that NaN equals NaN."""
    if tensor is other or tensor.shape != other.shape:
        return tensor is other
    copies = (
        torch.empty(other.shape, dtype=other.dtype).copy_(t.detach()) for t in (tensor, other)
    )
    return torch.equal(*(copy.view(-1).view(torch.uint8) for copy in copies))


def _skipped(names: Collection[str], patterns: list[str]) -> set[str]:
    """A pattern is a tensor's name, a module's name, or a glob."""
    skipped: set[str] = set()
    for pattern in patterns:
        found = {*fnmatch.filter(names, pattern), *fnmatch.filter(names, f"{pattern}.*")}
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
