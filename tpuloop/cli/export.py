"""`tpuloop export`: a checkpoint's weights as one safetensors file."""

from torch import Tensor

from tpuloop.checkpoint.container import Container, describe
from tpuloop.checkpoint.lease import is_our_file
from tpuloop.checkpoint.load import read_from
from tpuloop.checkpoint.read import Checkpoint, Ref
from tpuloop.checkpoint.run_folder import RunFolder
from tpuloop.checkpoint.slices import HostSlice
from tpuloop.checkpoint.storage import Bytes, Storage
from tpuloop.errors import CheckpointError, ConfigError, did_you_mean, some
from tpuloop.process import warn
from tpuloop.weights.files import flatten

WEIGHTS = "model.safetensors"


def run(location: str, destination: str, step: int | str, weights: str, force: bool) -> int:
    folder = RunFolder(destination)
    read_from(location, step, lambda checkpoint: _export(checkpoint, folder, weights, force))
    return 0


def _export(checkpoint: Checkpoint, folder: RunFolder, weights: str, force: bool) -> None:
    out = folder.storage
    extras = {n: checkpoint.file(n) for n in checkpoint.manifest.files if not is_our_file(n)}
    if folder.is_checkpoint() or WEIGHTS in extras:
        raise ConfigError(f"exporting to {out.root} would overwrite a file of a checkpoint")
    replacing = [WEIGHTS] if WEIGHTS in out.list("") else []
    taken = replacing + [name for name, data in extras.items() if _has_other(out, name, data)]
    if taken and not force:
        raise ConfigError(f"{out.root} already has {some(taken)}. Add --force to replace them.")

    tensors, notes = _weights(checkpoint, weights)
    kept: dict[int, str] = {}  # one name for tied tensors: safetensors cannot store a tie
    for name, tensor in tensors.items():
        kept.setdefault(id(tensor), name)
    if ties := [f"{n} (as {kept[id(t)]})" for n, t in tensors.items() if kept[id(t)] != n]:
        notes.append(f"Tied, and written once: {some(ties)}")
    slices = {name: [HostSlice.whole(tensors[name])] for name in kept.values()}

    # New weights come last, so that a folder that has them is complete. Where they replace old
    # ones they come first, since in a bucket their upload is the one most likely to fail.
    files: dict[str, list[Bytes]] = {name: [] for name in replacing}
    files |= {name: [data] for name, data in extras.items()}
    files[WEIGHTS] = Container(WEIGHTS, slices).chunks()
    out.replace_all(files)
    print(f"Exported {weights} at step {checkpoint.manifest.step} to {out.root}")
    for note in notes:
        print(f"  {note}")


def _has_other(out: Storage, name: str, data: bytes) -> bool:
    """A file that is the same already, as after a killed export, is not in the way."""
    try:
        return out.read(name, len(data)) != data
    except FileNotFoundError:
        return False
    except ValueError:  # it is longer
        return True


def _weights(checkpoint: Checkpoint, name: str) -> tuple[dict[str, Tensor], list[str]]:
    """A tracked object's tensors, and notes on what was renamed or left out."""
    entries = checkpoint.manifest.entries
    if name not in entries:
        hint = did_you_mean(name, entries)
        raise ConfigError(f"--weights: the checkpoint has {some(entries, 20)}.{hint}")
    values = list(flatten(checkpoint.value(entries[name].trees[0])))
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
    if count := len(checkpoint.about(name).get("frozen") or []):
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
