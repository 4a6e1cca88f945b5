"""Find again the frozen weights that `checkpoint.frozen: false` left out of a checkpoint."""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from tpuloop.checkpoint.deferred import cast, deferred, loaded
from tpuloop.checkpoint.manifest import checksum
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.slices import raw
from tpuloop.errors import ConfigError, some
from tpuloop.hf import hub
from tpuloop.hf.configs import ADAPTER_CONFIG, ADAPTER_NAMES
from tpuloop.hf.merge import trained_model
from tpuloop.process import warn
from tpuloop.weights.init_from import best_match

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def with_base(
    checkpoint: Checkpoint, model: nn.Module, saved: Mapping[str, Tensor]
) -> Callable[[str], Tensor]:
    """A function from a name in `model` to its tensor, whether or not the checkpoint has it."""
    sums: dict[str, str] = checkpoint.about("model").get("frozen") or {}
    location, taken = _base_of(checkpoint, model) if sums else ("", {})
    dtypes = list(_DTYPES)

    @functools.cache  # by checksum, so that tied tensors stay one
    def find(wanted: str) -> Tensor:
        names = [name for name, each in sums.items() if each == wanted]
        for source in (taken[name] for name in names if name in taken):
            for dtype in dict.fromkeys([*dtypes, source.dtype]):  # the run may have cast it
                if checksum(raw(loaded(source).to(dtype).contiguous())) == wanted:
                    dtypes.insert(0, dtype)
                    return cast(source, dtype)
        raise ConfigError(
            f"--merge: {location} does not have the {names[0]} that the run was trained with, and "
            "checkpoint.frozen left it out of the checkpoint"
        )

    own = model.state_dict(keep_vars=True)
    by_tensor: dict[int, Tensor] = {}

    def get(name: str) -> Tensor:
        if name in saved:
            return saved[name]
        if name not in sums:
            raise ConfigError(f"--merge: the checkpoint has no {name}")
        found = find(sums[name])  # equal values are no tie
        alone = deferred(found.shape, found.dtype, functools.partial(loaded, found))
        return by_tensor.setdefault(id(own[name]), alone)

    return get


def check_base_is_whole(files: dict[str, bytes], names: Collection[str]) -> None:
    """Warn if an adapter's base, where it is at hand, lacks weights that the run left frozen."""
    adapter = json.loads(files.get(ADAPTER_CONFIG, b"{}"))
    base = adapter.get("base_model_name_or_path")
    if not base or ADAPTER_NAMES not in files:
        return
    with contextlib.suppress(ConfigError):  # the adapter can be written without this look
        location = hub.recorded_base(adapter, cached_only=True)
        match = best_match(trained_model(files, list(names)), location, "", [], want_base=True)
        held = set(map(match.aliases.get, json.loads(files[ADAPTER_NAMES])["names"].values()))
        if drawn := [match.aliases[n] for n in match.missing if match.aliases[n] not in held]:
            warn(
                f"{base} lacks {some(drawn)}, and an adapter does not hold frozen weights, so each "
                "load draws them at random, and scores worse. Use --merge on a checkpoint with "
                "checkpoint.frozen: true, or train with their modules under modules_to_save."
            )


def _base_of(checkpoint: Checkpoint, model: nn.Module) -> tuple[str, dict[str, Tensor]]:
    config, problems = checkpoint.manifest.config, []
    has_adapter = ADAPTER_CONFIG in checkpoint.manifest.files
    adapter = json.loads(checkpoint.file(ADAPTER_CONFIG)) if has_adapter else {}
    recorded = adapter.get("base_model_name_or_path")
    for key, name in {"init_from": config.get("init_from"), "adapter": recorded}.items():
        try:
            if name:
                location, prefix = name, config.get("init_prefix")
                if key == "adapter":
                    location, prefix = hub.recorded_base(adapter, cached_only=False), None
                match = best_match(model, location, prefix or "", [], want_base=True)
                return name, match.taken
        except ConfigError as error:
            problems.append(str(error).removeprefix("init_from: "))
    why = "; ".join(problems) or "it names neither an init_from nor an adapter's base"
    raise ConfigError(f"--merge: the checkpoint left its base out, which is not found: {why}")
