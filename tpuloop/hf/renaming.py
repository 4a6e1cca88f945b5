"""`save_pretrained` writes some models under other names, or in other pieces, than they have."""

import copy
import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tpuloop.checkpoint.deferred import deferred, loaded

Pieces = list[tuple[str, str, Tensor]]  # each one's name, the pattern that it fits, and itself


def converted(model: Any, source: Mapping[str, Tensor], own: Collection[str]) -> dict[str, Tensor]:
    """A file's tensors as `from_pretrained` would hand them to a model with the names `own`."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    known = dict.fromkeys(own, True)
    result: dict[str, Tensor] = {}
    groups: dict[str, Pieces] = {}
    for name in sorted(source, key=dot_natural_key):  # so that expert 10 follows expert 9
        new, pattern = rename_source_key(
            name, renamings, converters, model.base_model_prefix, known
        )
        if new not in known and name in known:
            new, pattern = name, None
        if pattern is None:
            result[new] = source[name]
        else:
            groups.setdefault(new, []).append((name, pattern, source[name]))
    for target, pieces in groups.items():
        rule = next(each for each in reversed(converters) if pieces[0][1] in each.source_patterns)
        convert = functools.partial(_convert, model, rule, target, pieces)
        for name, outline in convert(_outline).items():
            load = functools.partial(_one, convert, name)
            result[name] = deferred(outline.shape, outline.dtype, load)
    return result


def _convert(model: Any, rule: Any, target: str, pieces: Pieces, get: Any) -> dict[str, Tensor]:
    rule = copy.deepcopy(rule)  # it keeps what it is given
    for name, pattern, tensor in pieces:
        rule.add_tensor(target, name, pattern, functools.partial(get, tensor))
    results = rule.convert(target, model=model, config=model.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


def _one(convert: Any, name: str) -> Tensor:
    return convert(loaded)[name]


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
