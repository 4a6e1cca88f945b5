"""`init_from`: pair the tensors in a file with a model's, by their names, and load them."""

from __future__ import annotations

import collections
import fnmatch
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tpuloop.checkpoint.load import read_from
from tpuloop.checkpoint.read import Checkpoint, deferred_value
from tpuloop.checkpoint.run_folder import RunFolder
from tpuloop.checkpoint.slices import cast, loaded, tensor_checksum
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.config.schema import Config
from tpuloop.errors import ConfigError, did_you_mean, some
from tpuloop.hf import ADAPTER_CONFIG, HUB, configs, download, has_adapters, recorded_base
from tpuloop.process import say
from tpuloop.weights import files

# What torch.compile, FSDP and activation checkpointing put anywhere in a name.
_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|orig_module|(fsdp|checkpoint)_wrapped_module)\.")


def init_from(
    model: nn.Module, config: Config, is_new: bool, wanted: Collection[str] | None
) -> dict[str, Tensor]:
    """Returns the values of the tensors on the meta device, which are not read yet.

    With `wanted`, no other trained weight is read, since a checkpoint is about to overwrite it.
    """
    location, prefix = str(config.init_from), config.init_prefix or ""
    match = best_match(model, location, prefix, config.init_skip)
    later = {}
    if is_new and has_adapters(model) and (settings := _adapter_of_run(location)):
        configs.check_adapter_settings(model, settings, location)
    if isinstance(match, _AdapterMatch):
        configs.check_adapter_settings(model, match.settings, location)
        if is_new:
            configs.check_adapter_start(model, match.settings, location)
            _check_same_base(model, match)
        if any(t.is_meta for name, t in match.own.items() if name not in match.aliases):
            base = configs.base_of(match.settings, location)
            of_base = best_match(model, base, "", config.init_skip, want_base=True)
            of_base.missing = [name for name in of_base.missing if name not in match.taken]
            later = _load(model, of_base, wanted)
            recorded = match.settings["base_model_name_or_path"], match.settings.get("revision")
            configs.note_base(model, *recorded)
    elif has_adapters(model) and configs.base_names(model).keys() == match.aliases.keys():
        configs.check_base_can_come_later(model)
        configs.note_base(model, location)
    configs.take_generation_config(model, location)
    return later | _load(model, match, wanted)


def _adapter_of_run(location: str) -> dict[str, Any]:
    def read(checkpoint: Checkpoint) -> dict[str, Any]:
        has_one = ADAPTER_CONFIG in checkpoint.manifest.files
        return json.loads(checkpoint.file(ADAPTER_CONFIG)) if has_one else {}

    return read_from(location, "latest", read) if is_run(location) else {}


def is_run(location: str) -> bool:
    if location.startswith(HUB):
        return False
    folder = RunFolder(location)
    return not os.path.isfile(folder.url) and folder.contents().has_saved


def _check_same_base(model: Any, adapter: _AdapterMatch) -> None:
    """If the adapter names another base than the model does, and that is at hand, compare them."""
    name = adapter.settings.get("base_model_name_or_path")
    if name in (None, "", model.active_peft_config.base_model_name_or_path):
        return
    try:
        base = best_match(model, recorded_base(adapter.settings, True), "", [], want_base=True)
    except ConfigError:
        return
    pairs = ((t, base.own[n]) for n, t in base.taken.items() if n not in adapter.aliases)
    if not all(own.is_meta or t.shape != own.shape or same(t, own) for t, own in pairs):
        raise ConfigError(
            f"init_from: the adapter in {adapter.location} was trained on {name}, and the model "
            "has other weights. Build the model from that base."
        )


def best_match(
    model: nn.Module, location: str, prefix: str, skip: list[str], want_base: bool = False
) -> Match:
    """The first way to read the files that leaves nothing missing, or else the closest."""
    tried, errors = [], []
    for make in _matches(model, location, prefix.rstrip("."), skip, want_base):
        try:
            tried.append(make())
        except ConfigError as error:
            errors.append(error)
            continue
        if not tried[-1].missing:
            return tried[-1]
    if errors:
        raise errors[0]
    return max(tried, key=lambda match: len(match.taken))


def _matches(
    model: nn.Module, location: str, prefix: str, skip: list[str], want_base: bool
) -> Iterator[Callable[[], Match]]:
    own = {name: value for name, value in state_of(model).items() if isinstance(value, Tensor)}
    path = download(location) if location.startswith(HUB) else location
    try:
        values, frozen = _read(path, prefix, defer=any(t.is_meta for t in own.values()))
    except files.NoWeights:
        if want_base or not files.read_adapter(path):
            raise
        if not has_adapters(model):
            _refuse_adapter(model, location)
    else:
        if frozen and not want_base and all(_has_sum(own.get(n), s) for n, s in frozen.items()):
            # The run left its frozen weights out, and this model has the very same.
            yield partial(
                Match, location, values, own, {n: n for n in own if n not in frozen}, prefix, skip
            )
        only_adapters = values and all(
            re.search(r"\.(lora_|modules_to_save)", n) for n, _ in values
        )
        if only_adapters and not (has_adapters(model) and files.read_adapter(path)):
            yield partial(_refuse_adapter, model, location)  # unless one of the next fits
        yield partial(Match, location, values, own, {name: name for name in own}, prefix, skip)
        if as_base := configs.as_saved_by_transformers(model, values, prefix):
            yield partial(Match, location, as_base[0], own, as_base[1], prefix, skip)
    if has_adapters(model) and not want_base and (adapter := files.read_adapter(path)):
        (values, settings), aliases = adapter, configs.adapter_aliases(model)
        yield partial(_AdapterMatch, settings, location, values, own, aliases, "", skip)


def _has_sum(tensor: Tensor | None, checksum: str) -> bool:
    return tensor is not None and not tensor.is_meta and tensor_checksum(tensor) == checksum


def _refuse_adapter(model: nn.Module, location: str) -> NoReturn:
    if has_adapters(model):
        raise ConfigError(
            f"init_from: {location} has adapters without their base, and the model does not have "
            "that base's weights. Build it from that base with from_pretrained, or use the folder "
            f"from: tpuloop export {location} OUT"
        )
    raise ConfigError(
        f"init_from: {location} is a PEFT adapter, and the model has none. Wrap the model with "
        "get_peft_model, or merge the adapter into its base first."
    ) from None


def _load(model: nn.Module, match: Match, wanted: Collection[str] | None) -> dict[str, Tensor]:
    match.check()
    state, taken = state_of(model), match.taken
    for name in [*taken] if wanted is not None else ():
        if state[name].requires_grad and name not in (wanted or ()):
            taken[name] = torch.zeros((), dtype=state[name].dtype).expand(state[name].shape)
    real = [name for name in taken if not state[name].is_meta]
    with torch.no_grad():
        for name in real:
            state[name].copy_(loaded(taken[name]))
    now = state_of(model)
    if any(now[name] is not state[name] and not same(now[name], state[name]) for name in real):
        model.load_state_dict(state)  # state_dict() gave copies, as get_extra_state may

    strip, add = match.strip, match.add
    renamed = f" (names with {strip!r} in place of {add!r})" if strip != add else ""
    say(f"Loaded {len(taken)} tensors from {match.location}{renamed}")
    for what, names in _notes(match, state).items():
        if names:
            say(f"  {what}: {some(names)}")
    return {name: tensor for name, tensor in taken.items() if state[name].is_meta}


def _notes(match: Match, state: Any) -> dict[str, list[str]]:
    own, taken, skipped, strip = match.own, match.taken, sorted(match.skipped), match.strip
    last = {id(own[name]): name for name in taken}  # of tied names, the one that was copied last
    used = {strip + match.aliases[name].removeprefix(match.add) for name in taken}
    return {
        "Started afresh, as init_skip asks": [n for n in skipped if id(own[n]) not in last],
        "Loaded in spite of init_skip, through a tie": [n for n in skipped if id(own[n]) in last],
        "Loaded, though outside init_prefix": sorted(used.difference(match.chosen)),
        "Loaded with a loss of precision": [
            f"{name} ({taken[name].dtype} to {own[name].dtype})"
            for name in last.values()
            if _loses_precision(taken[name], own[name].dtype)
        ],
        "Not in the file, and left as built": match.absent,
        "Unexpected, and not loaded": match.unexpected,
        f"Outside {strip!r}, and not loaded": [n for n in match.source if not n.startswith(strip)],
        "Tied here but different there, and not loaded": [
            f"{name} (tied to {winner})"
            for name in taken
            if (winner := last[id(own[name])]) != name and not same(taken[name], taken[winner])
        ],
        "Named like another tensor, and not loaded": match.clashes,
        "Not plain tensors, and not loaded": _unreadable(
            [*match.values, *files.named_leaves(state)]
        ),
    }


def _loses_precision(tensor: Tensor, dtype: torch.dtype) -> bool:
    widens = dtype is torch.float32 and tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.dtype != dtype and not widens and not same(cast(tensor, dtype), tensor)


def _read(location: str, prefix: str, defer: bool) -> tuple[files.Values, dict[str, str]]:
    """The values, and if it is a run, the checksums of the frozen weights that it left out."""

    def model_of(checkpoint: Checkpoint) -> files.Values:
        entries = checkpoint.manifest.entries
        if "model" not in entries:
            raise ConfigError(f"init_from: {checkpoint.url} has {some(entries)}, but no model")
        tree = entries["model"].trees[0]
        weights = deferred_value(checkpoint, tree) if defer else checkpoint.value(tree)
        values = list(files.named_leaves(weights))
        if prefix not in entries or any(is_under(name, prefix) for name, _ in values):
            return values
        if prefix != "model":
            raise ConfigError(
                f"init_prefix: init_from takes only the model of a run. To start from {prefix}, "
                f"use the folder from: tpuloop export {location} OUT --weights {prefix}"
            )
        return list(files.named_leaves(weights, prefix))

    if is_run(location):
        return read_from(
            location, "latest", lambda c: (model_of(c), c.about("model").get("frozen") or {})
        )
    return files.read(RunFolder(location).url), {}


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


class _AdapterMatch(Match):
    def __init__(self, settings: dict[str, Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.settings = settings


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
