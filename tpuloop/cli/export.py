"""Write a checkpoint's weights as OUT/model.safetensors, with the files of save_extras."""

import argparse
from typing import Any

from tpuloop.errors import CheckpointError, ConfigError, did_you_mean, some
from tpuloop.process import warn

WEIGHTS = "model.safetensors"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or one checkpoint")
    parser.add_argument("out", metavar="OUT", help="the folder to write")
    parser.add_argument("--step", type=_step, default="latest", help="latest, best or a number")
    parser.add_argument("--weights", default="model", metavar="NAME", help="a tracked name, as ema")
    parser.add_argument("--force", action="store_true", help="replace files that are in OUT")


def run(options: argparse.Namespace) -> int:
    from tpuloop.checkpoint.container import Container
    from tpuloop.checkpoint.lease import is_our_file
    from tpuloop.checkpoint.load import find
    from tpuloop.checkpoint.run_folder import RunFolder
    from tpuloop.checkpoint.slices import HostSlice

    checkpoint, folder = find(options.run, options.step), RunFolder(options.out)
    out = folder.storage
    extras = [name for name in checkpoint.manifest.files if not is_our_file(name)]
    present = out.list("")
    if folder.is_checkpoint() or WEIGHTS in extras:
        raise ConfigError(f"exporting to {out.root} would overwrite a file of a checkpoint")
    taken = [name for name in [WEIGHTS, *extras] if name.partition("/")[0] in present]
    if taken and not options.force:
        raise ConfigError(f"{out.root} already has {some(taken)}. Add --force to replace them.")

    firsts: dict[int, str] = {}  # safetensors has no ties, and loaders tie them again
    weights = _weights(checkpoint, options.weights)
    kept = {name: t for name, t in weights.items() if firsts.setdefault(id(t), name) == name}
    files = {name: checkpoint.file(name) for name in extras}
    for name, data in files.items():
        out.write(name, [data])
    slices = {name: [HostSlice.whole(tensor)] for name, tensor in kept.items()}
    out.write(WEIGHTS, Container(WEIGHTS, slices).chunks())
    print(f"Exported {options.weights} at step {checkpoint.manifest.step} to {out.root}")
    return 0


def _weights(checkpoint: Any, name: str) -> dict[str, Any]:
    """A tracked object's tensors. If it wraps a copy of the model, they get the model's names."""
    from tpuloop.weights.files import flatten

    entries = checkpoint.manifest.entries
    if name not in entries:
        raise ConfigError(
            f"--weights: the checkpoint has {some(entries, 20)}.{did_you_mean(name, entries)}"
        )
    tensors = dict(flatten(checkpoint.value(entries[name].trees[0])))
    if not tensors:
        raise CheckpointError(f"{name} holds no named tensors")
    if left_out := checkpoint.about(name).get("frozen"):
        warn(
            f"checkpoint.frozen was false, so {len(left_out)} frozen tensors are not in the export"
        )

    names = list(checkpoint.outline(entries["model"].trees[0])) if "model" in entries else []
    for key in tensors if names else []:
        prefix = key.removesuffix(names[0])
        if key.endswith(f".{names[0]}") and all(prefix + each in tensors for each in names):
            return {each: tensors[prefix + each] for each in names}
    return tensors


def _step(text: str) -> int | str:
    if text not in ("latest", "best") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"should be latest, best or a number, not {text!r}")
    return int(text) if text.isdecimal() else text
