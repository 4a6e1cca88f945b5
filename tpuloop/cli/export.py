"""`tpuloop export`: a checkpoint's weights as safetensors, a tensor at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tpuloop.checkpoint.container import Container, describe
from tpuloop.checkpoint.deferred import deferred, deferred_value, loaded
from tpuloop.checkpoint.lease import is_our_file
from tpuloop.checkpoint.load import read_from
from tpuloop.checkpoint.read import Checkpoint, Ref
from tpuloop.checkpoint.run_folder import RunFolder
from tpuloop.checkpoint.slices import HostSlice
from tpuloop.checkpoint.storage import Bytes, Storage
from tpuloop.errors import CheckpointError, ConfigError, did_you_mean, some
from tpuloop.hf import export as hf
from tpuloop.hf.configs import ADAPTER_CONFIG, ADAPTER_NAMES, ADAPTER_WEIGHTS, CONFIG
from tpuloop.hf.merge import merged, trained_model
from tpuloop.process import warn
from tpuloop.state import ATTRIBUTES
from tpuloop.weights.base import check_base_is_whole, with_base
from tpuloop.weights.files import flatten

WEIGHTS = "model.safetensors"
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Tensors = dict[str, Tensor]


def run(
    location: str,
    destination: str,
    step: int | str,
    weights: str,
    force: bool,
    dtype: str | None,
    merge: bool,
) -> int:
    folder = RunFolder(destination)

    def export(checkpoint: Checkpoint) -> None:
        extras = {n: checkpoint.file(n) for n in checkpoint.manifest.files if not is_our_file(n)}
        if folder.is_checkpoint() or WEIGHTS in extras:
            raise ConfigError(f"exporting to {folder.url} would overwrite a file of a checkpoint")
        tensors, notes = _weights(checkpoint, weights, merge)
        files = _contents(checkpoint, tensors, extras, _DTYPES.get(dtype or ""), merge, notes)
        _write(folder.storage, extras, files, force)
        print(f"Exported {weights} at step {checkpoint.manifest.step} to {folder.storage.root}")
        for note in notes:
            print(f"  {note}")

    read_from(location, step, export)
    return 0


def _contents(
    checkpoint: Checkpoint,
    tensors: Tensors,
    extras: dict[str, bytes],
    dtype: torch.dtype | None,
    merge: bool,
    notes: list[str],
) -> dict[str, Tensors]:
    """The tensors of each file, not read yet. `extras` and `notes` are brought up to date."""
    files, saved = {}, dict(extras)
    if merge:
        model = trained_model(extras, list(tensors))
        tensors = merged(model, with_base(checkpoint, model, tensors), extras, dtype)
    elif adapter := hf.adapter(tensors, extras):
        check_base_is_whole(saved, tensors)
        files[ADAPTER_WEIGHTS] = adapter
        notes.append("An adapter, for PeftModel.from_pretrained. For a whole model, add --merge.")
    notes += hf.fit_config(tensors, extras, dtype)

    kept: dict[int, str] = {}  # one name for tied tensors: safetensors cannot store a tie
    for name, tensor in tensors.items():
        kept.setdefault(id(tensor), name)
    if ties := [f"{n} (as {kept[id(t)]})" for n, t in tensors.items() if kept[id(t)] != n]:
        notes.append(f"Tied, and written once: {some(ties)}")
    files[WEIGHTS] = {name: tensors[name] for name in kept.values()}
    return {file: {n: _as(dtype, n, t) for n, t in each.items()} for file, each in files.items()}


def _as(dtype: torch.dtype | None, name: str, tensor: Tensor) -> Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor

    def load() -> Tensor:
        values = loaded(tensor)
        result = values.to(dtype)
        if dtype is torch.float16 and (result.isinf() != values.float().isinf()).any():
            raise ConfigError(f"--dtype: {name} has values too large for fp16. Use bf16.")
        return result

    return deferred(tensor.shape, dtype, load)


def _write(out: Storage, extras: dict[str, bytes], files: dict[str, Tensors], force: bool) -> None:
    present = out.list("")
    extras = {name: data for name, data in extras.items() if name not in files}
    replacing = [name for name in files if name in present]
    taken = replacing + [name for name, data in extras.items() if _has_other(out, name, data)]
    if taken and not force:
        raise ConfigError(f"{out.root} already has {some(taken)}. Add --force to replace them.")
    # Transformers goes by which of these it finds, so an earlier export's would mislead it.
    if CONFIG in extras or ADAPTER_CONFIG in extras:
        stale = {CONFIG, ADAPTER_CONFIG} & present.keys() - extras.keys()
        if stale:
            raise ConfigError(
                f"{out.root} has {some(stale)}, from another kind of export, with which these "
                "weights would open wrongly. Choose another folder, or delete that file."
            )

    # New weights come last, so that a folder that has them is complete. Where they replace old
    # ones they come first, since in a bucket their upload is the one most likely to fail.
    chunks: dict[str, Sequence[Bytes]] = {name: [] for name in replacing}
    chunks |= {name: [data] for name, data in extras.items()}
    for file, tensors in files.items():
        slices = {name: [HostSlice.whole(tensor)] for name, tensor in tensors.items()}
        chunks[file] = Container(file, slices).chunks()
    out.replace_all(chunks)


def _has_other(out: Storage, name: str, data: bytes) -> bool:
    """A file that is the same already, as after a killed export, is not in the way."""
    try:
        return out.read(name, len(data)) != data
    except FileNotFoundError:
        return False
    except ValueError:  # it is longer
        return True


def _weights(checkpoint: Checkpoint, name: str, merge: bool) -> tuple[Tensors, list[str]]:
    """A tracked object's tensors, and notes on what was renamed or left out."""
    entries = {k: v for k, v in checkpoint.manifest.entries.items() if k != ATTRIBUTES}
    if name not in entries:
        hint = did_you_mean(name, entries)
        raise ConfigError(f"--weights: the checkpoint has {some(entries, 20)}.{hint}")
    values = list(flatten(deferred_value(checkpoint, entries[name].trees[0])))
    tensors = {key: value for key, value in values if isinstance(value, Tensor)}
    if not tensors:
        raise CheckpointError(f"{name} holds no named tensors")
    prefix, names = _model_inside(checkpoint, tensors)
    chosen = {each: tensors[prefix + each] for each in names}

    way_out = f"tpuloop.load({checkpoint.url!r})[{name!r}] has all of it"
    if odd := [f"{key} ({t.dtype})" for key, t in chosen.items() if describe(t) is None]:
        raise CheckpointError(
            f"safetensors has no type for {some(odd)}, so nothing was exported. {way_out}, "
            "to cast or to give to torch.save."
        )
    count = len(checkpoint.about(name).get("frozen") or [])
    if count and not merge and ADAPTER_NAMES not in checkpoint.manifest.files:
        warn(f"checkpoint.frozen was false, so {count} frozen tensors are not in the export")
    if (ranks := len(entries[name].trees)) > 1:
        warn(f"each of {ranks} ranks has its own {name}, and only rank 0's is exported. {way_out}.")

    notes = [f"Names are without their prefix {prefix!r}"] if prefix else []
    written = {prefix + key: tensor for key, tensor in chosen.items()}
    if rest := [key for key, value in values if key not in written or written[key] is not value]:
        notes.append(f"Left out: {some(rest)}. {way_out}.")
    return chosen, notes


def _model_inside(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> tuple[str, list[str]]:
    """If they include a copy of the model, its prefix and its names. Else all their names."""
    model = checkpoint.manifest.entries.get("model")
    outline = flatten(checkpoint.outline(model.trees[0]) if model else {})
    if names := [name for name, value in outline if isinstance(value, Ref)]:
        for key in sorted(tensors, key=lambda key: "[" in key):  # a list is the last resort
            prefix = key.removesuffix(names[0])
            if key.endswith(f".{names[0]}") and all(prefix + each in tensors for each in names):
                return prefix, names
    return "", list(tensors)
