"""`tpuloop export`: a checkpoint's weights as one safetensors file."""

from typing import Any

from tpuloop.checkpoint.container import Container
from tpuloop.checkpoint.lease import is_our_file
from tpuloop.checkpoint.load import find
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.run_folder import RunFolder
from tpuloop.checkpoint.slices import HostSlice
from tpuloop.errors import CheckpointError, ConfigError, did_you_mean, some
from tpuloop.process import warn
from tpuloop.weights.files import flatten

WEIGHTS = "model.safetensors"


def run(location: str, destination: str, step: int | str, weights: str, force: bool) -> int:
    checkpoint, folder = find(location, step), RunFolder(destination)
    out = folder.storage
    extras = [name for name in checkpoint.manifest.files if not is_our_file(name)]
    present = out.list("")
    if folder.is_checkpoint() or WEIGHTS in extras:
        raise ConfigError(f"exporting to {out.root} would overwrite a file of a checkpoint")
    taken = [name for name in [WEIGHTS, *extras] if name.partition("/")[0] in present]
    if taken and not force:
        raise ConfigError(f"{out.root} already has {some(taken)}. Add --force to replace them.")

    kept: dict[int, str] = {}  # one name for tied tensors: safetensors cannot store a tie
    tensors = _weights(checkpoint, weights)
    for name, tensor in tensors.items():
        kept.setdefault(id(tensor), name)
    files = {name: checkpoint.file(name) for name in extras}
    for name, data in files.items():
        out.write(name, [data])
    slices = {name: [HostSlice.whole(tensors[name])] for name in kept.values()}
    out.write(WEIGHTS, Container(WEIGHTS, slices).chunks())
    print(f"Exported {weights} at step {checkpoint.manifest.step} to {out.root}")
    return 0


def _weights(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """A tracked object's tensors. If it wraps a copy of the model, they get the model's names."""
    entries = checkpoint.manifest.entries
    if name not in entries:
        hint = did_you_mean(name, entries)
        raise ConfigError(f"--weights: the checkpoint has {some(entries, 20)}.{hint}")
    tensors = dict(flatten(checkpoint.value(entries[name].trees[0])))
    if not tensors:
        raise CheckpointError(f"{name} holds no named tensors")
    if count := len(checkpoint.about(name).get("frozen") or []):
        warn(f"checkpoint.frozen was false, so {count} frozen tensors are not in the export")

    names = list(checkpoint.outline(entries["model"].trees[0])) if "model" in entries else []
    if not names:
        return tensors
    for key in tensors:
        prefix = key.removesuffix(names[0])
        if key.endswith(f".{names[0]}") and all(prefix + each in tensors for each in names):
            return {each: tensors[prefix + each] for each in names}
    return tensors
