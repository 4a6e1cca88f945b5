"""`init_from`: put weights from elsewhere into a model that has just been built."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tpuloop.checkpoint.deferred import cast, deferred_value, loaded
from tpuloop.checkpoint.load import read_from
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.run_folder import RunFolder
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.config.schema import Config
from tpuloop.errors import ConfigError, some
from tpuloop.hf import configs, hub, sources
from tpuloop.hf.models import has_adapters
from tpuloop.weights import files
from tpuloop.weights.matching import Match, is_under, same

Say = Callable[[str], None]


def init_from(model: nn.Module, config: Config, say: Say) -> dict[str, Tensor]:
    """Returns the values of the tensors on the meta device, which are not read yet."""
    location, prefix = str(config.init_from), config.init_prefix or ""
    match = best_match(model, location, prefix, config.init_skip)
    later = {}
    if isinstance(match, _AdapterMatch):
        sources.check_adapter_settings(model, match.settings, location)
        if any(t.is_meta for name, t in match.own.items() if name not in match.aliases):
            base = sources.base_of(match.settings, location)
            of_base = best_match(model, base, "", config.init_skip, want_base=True)
            of_base.missing = [name for name in of_base.missing if name not in match.taken]
            later = _load(model, of_base, say)
            recorded = match.settings["base_model_name_or_path"], match.settings.get("revision")
            sources.note_base(model, *recorded)
    elif has_adapters(model) and len(match.aliases) < len(match.own):
        sources.check_base_can_come_later(model)
        sources.note_base(model, location)
    configs.take_generation_config(model, location)
    return later | _load(model, match, say)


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


class _AdapterMatch(Match):
    def __init__(self, settings: dict[str, Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.settings = settings


def _matches(
    model: nn.Module, location: str, prefix: str, skip: list[str], want_base: bool
) -> Iterator[Callable[[], Match]]:
    own = {name: value for name, value in state_of(model).items() if isinstance(value, Tensor)}
    path = hub.download(location) if location.startswith(hub.HUB) else location
    try:
        values = _read(path, prefix, defer=any(tensor.is_meta for tensor in own.values()))
    except files.NoWeights:
        if want_base or not files.read_adapter(path):
            raise
        if not has_adapters(model):
            _refuse_adapter(model, location)
    else:
        only_adapters = values and all(
            re.search(r"\.(lora_|modules_to_save)", n) for n, _ in values
        )
        if only_adapters and not (has_adapters(model) and files.read_adapter(path)):
            yield partial(_refuse_adapter, model, location)  # unless one of the next fits
        yield partial(Match, location, values, own, {name: name for name in own}, prefix, skip)
        if as_base := sources.as_saved_by_transformers(model, values, prefix):
            yield partial(Match, location, as_base[0], own, as_base[1], prefix, skip)
    if has_adapters(model) and not want_base and (adapter := files.read_adapter(path)):
        (values, settings), aliases = adapter, sources.adapter_aliases(model)
        yield partial(_AdapterMatch, settings, location, values, own, aliases, "", skip)


def _refuse_adapter(model: nn.Module, location: str) -> NoReturn:
    if has_adapters(model):
        raise ConfigError(
            f"init_from: {location} has adapters without their base. Use the folder from: "
            f"tpuloop export {location} OUT"
        )
    raise ConfigError(
        f"init_from: {location} is a PEFT adapter, and the model has none. Wrap the model with "
        "get_peft_model, or merge the adapter into its base first."
    ) from None


def _load(model: nn.Module, match: Match, say: Say) -> dict[str, Tensor]:
    match.check()
    state, taken = state_of(model), match.taken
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
        "Not plain tensors, and not loaded": _unreadable([*match.values, *files.flatten(state)]),
    }


def _loses_precision(tensor: Tensor, dtype: torch.dtype) -> bool:
    widens = dtype is torch.float32 and tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.dtype != dtype and not widens and not same(cast(tensor, dtype), tensor)


def _read(location: str, prefix: str, defer: bool) -> files.Values:
    def model_of(checkpoint: Checkpoint) -> files.Values:
        entries = checkpoint.manifest.entries
        if "model" not in entries:
            raise ConfigError(f"init_from: {checkpoint.url} has {some(entries)}, but no model")
        tree = entries["model"].trees[0]
        weights = deferred_value(checkpoint, tree) if defer else checkpoint.value(tree)
        values = list(files.flatten(weights))
        if prefix not in entries or any(is_under(name, prefix) for name, _ in values):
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
