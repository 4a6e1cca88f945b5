"""`init_from`: put weights from elsewhere into a model that has just been built."""

import collections
import fnmatch
import os
import re
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from tpuloop.checkpoint.load import load
from tpuloop.checkpoint.run_folder import RunFolder
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.config.schema import Config
from tpuloop.errors import ConfigError, did_you_mean, some
from tpuloop.weights import files

# What torch.compile, FSDP and activation checkpointing put anywhere in a name.
_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|orig_module|(fsdp|checkpoint)_wrapped_module)\.")


def init_from(model: nn.Module, config: Config, say: Callable[[str], None]) -> None:
    location = str(config.init_from)
    source = {_WRAPPERS.sub("", name): tensor for name, tensor in _read(location).items()}
    own = {k: v for k, v in state_of(model).items() if isinstance(v, Tensor)}
    skipped = _skipped(own, config.init_skip)
    strip, add = _prefixes(source, own.keys() - skipped, config.init_prefix)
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
    missing = [n for n, t in own.items() if id(t) not in covered and "num_batches_tracked" not in n]
    unexpected = [name for name in offered if name not in own]
    if missing:
        spare = f" It has {some(unexpected)}, which the model does not." if unexpected else ""
        raise ConfigError(f"init_from: {location} lacks {some(missing)}.{spare} {way_out}")

    with torch.no_grad():
        for name, tensor in taken.items():
            own[name].copy_(tensor)
    renamed = f" (names with {strip!r} in place of {add!r})" if strip != add else ""
    say(f"Loaded {len(taken)} tensors from {location}{renamed}")
    if skipped:
        say(f"  Started afresh, as init_skip asks: {some(sorted(skipped))}")
    if unexpected:
        say(f"  Unexpected, and not loaded: {some(unexpected)}")


def _read(location: str) -> dict[str, Tensor]:
    folder = RunFolder(location)
    if not os.path.isfile(folder.url) and folder.contents().has_saved:
        return dict(files.flatten(load(location)["model"]))
    return files.read(folder.url)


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


def _prefixes(
    source: Mapping[str, Tensor], own: Collection[str], given: str | None
) -> tuple[str, str]:
    """What to take off the source's names, and what to put on, so that most names match."""
    if given is not None:
        source = {name: t for name, t in source.items() if name.startswith(given.rstrip(".") + ".")}
    endings = collections.defaultdict(list)
    for name in own:
        for prefix, rest in _splits(name):
            endings[rest].append(prefix)
    votes = collections.Counter[tuple[str, str]]()
    for name in source:
        for strip, rest in _splits(name):
            for add in endings.get(rest, ()):
                # If both prefixes end alike, a shorter pair says the same.
                if not strip or strip.split(".")[-2:] != add.split(".")[-2:]:
                    votes[strip, add] += 1
    most = max(votes.values(), default=0)
    best = [pair for pair, count in votes.items() if count == most]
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
