"""Checkpoints of 0.2 have what hooks changed on modules as the model's "edits"."""

from typing import Any

import torch
from torch import Tensor, nn

from tpuloop.state import State
from tpuloop.values import is_scalar


@torch.no_grad()
def apply_edits(state: State, edits: dict[Any, Any]) -> None:
    objects = state.entries() | {f"placed module {n}": m for n, m in enumerate(state.placed)}
    for owner, obj in list(objects.items()):
        objects |= obj.named_modules(prefix=owner) if isinstance(obj, nn.Module) else ()
    for (_, path, name), edit in edits.items():
        obj, value = objects.get(path), edit["value"]
        if name.endswith(".requires_grad"):
            obj, name = getattr(obj, name.partition(".")[0], None), "requires_grad"
        built = getattr(obj, name, None)
        if isinstance(value, Tensor):
            if isinstance(built, Tensor) and built.shape == value.shape:
                setattr(
                    obj, name, built.copy_(value) if edit["in place"] else value.to(built.device)
                )
        elif obj is not None:
            is_plain = is_scalar(built) or isinstance(built, list | dict)
            is_new = edit["was"] is None and name not in vars(obj)
            if is_new or not is_plain or repr(built) == repr(edit["was"]):
                setattr(obj, name, value)
