"""`tpuloop export`: a checkpoint's weights as safetensors, a tensor at a time."""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from tpuloop.checkpoint.load import read_from
from tpuloop.checkpoint.read import Checkpoint, Ref, deferred_value
from tpuloop.checkpoint.run_folder import RunFolder, is_our_file
from tpuloop.checkpoint.slices import HostSlice, cast, deferred, loaded, tensor_checksum
from tpuloop.checkpoint.storage import Bytes, Storage
from tpuloop.checkpoint.write import Container, safetensors_type
from tpuloop.errors import CheckpointError, ConfigError, did_you_mean, some
from tpuloop.hf import ADAPTER_CONFIG, ADAPTER_NAMES, ADAPTER_WEIGHTS, CONFIG, recorded_base
from tpuloop.hf.export import adapter_tensors, fit_config, merged, trained_model
from tpuloop.process import warn
from tpuloop.state import ATTRIBUTES
from tpuloop.weights.files import named_leaves
from tpuloop.weights.init_from import best_match, is_run

WEIGHTS = "model.safetensors"
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Tensors = dict[str, Tensor]
_CASTS = (torch.float32, torch.bfloat16, torch.float16)


def export(
    location: str,
    destination: str,
    step: int | str,
    weights: str,
    force: bool,
    dtype: str | None,
    merge: bool,
) -> int:
    folder = RunFolder(destination)

    def write(checkpoint: Checkpoint) -> None:
        extras = {n: checkpoint.file(n) for n in checkpoint.manifest.files if not is_our_file(n)}
        if folder.is_checkpoint() or WEIGHTS in extras:
            raise ConfigError(f"exporting to {folder.url} would overwrite a file of a checkpoint")
        tensors, notes = _weights(checkpoint, weights, merge)
        files = _contents(checkpoint, tensors, extras, _DTYPES.get(dtype or ""), merge, notes)
        _write(folder.storage, extras, files, force)
        print(f"Exported {weights} at step {checkpoint.manifest.step} to {folder.storage.root}")
        for note in notes:
            print(f"  {note}")

    read_from(location, step, write)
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
    elif adapter := adapter_tensors(tensors, extras):
        check_base_is_whole(saved, tensors)
        files[ADAPTER_WEIGHTS] = adapter
        notes.append("An adapter, for PeftModel.from_pretrained. For a whole model, add --merge.")
    notes += fit_config(tensors, extras, dtype)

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
    values = list(named_leaves(deferred_value(checkpoint, entries[name].trees[0])))
    tensors = {key: value for key, value in values if isinstance(value, Tensor)}
    if not tensors:
        raise CheckpointError(f"{name} holds no named tensors")
    prefix, names = _model_inside(checkpoint, tensors)
    chosen = {each: tensors[prefix + each] for each in names}

    way_out = f"tpuloop.load({checkpoint.url!r})[{name!r}] has all of it"
    if odd := [f"{key} ({t.dtype})" for key, t in chosen.items() if safetensors_type(t) is None]:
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
    outline = named_leaves(checkpoint.outline(model.trees[0]) if model else {})
    if names := [name for name, value in outline if isinstance(value, Ref)]:
        for key in sorted(tensors, key=lambda key: "[" in key):  # a list is the last resort
            prefix = key.removesuffix(names[0])
            if key.endswith(f".{names[0]}") and all(prefix + each in tensors for each in names):
                return prefix, names
    return "", list(tensors)


def with_base(
    checkpoint: Checkpoint, model: nn.Module, saved: Mapping[str, Tensor]
) -> Callable[[str], Tensor]:
    """A function from a name in `model` to its tensor, whether or not the checkpoint has it."""
    sums: dict[str, str] = checkpoint.about("model").get("frozen") or {}
    location, taken = _base_of(checkpoint, model) if sums else ("", {})
    dtypes = list(_CASTS)

    @functools.cache  # by checksum, so that tied tensors stay one
    def find(wanted: str) -> Tensor:
        names = [name for name, each in sums.items() if each == wanted]
        for source in (taken[name] for name in names if name in taken):
            for dtype in dict.fromkeys([*dtypes, source.dtype]):  # the run may have cast it
                if tensor_checksum(loaded(source).to(dtype)) == wanted:
                    dtypes.insert(0, dtype)
                    return cast(source, dtype)
        raise ConfigError(
            f"--merge: {location} does not have the {names[0]} that the run was trained with, and "
            "checkpoint.frozen left it out of the checkpoint. If the adapters change their base, "
            "as PiSSA does, export without --merge, and use PEFT's merge_and_unload()."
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
        location = recorded_base(adapter, cached_only=True)
        if is_run(location):
            warn(
                f"this adapter's base is the run {base}, which Transformers cannot open. Export "
                "that too, and load the adapter on its export. Or add --merge."
            )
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
                    location, prefix = recorded_base(adapter, cached_only=False), None
                match = best_match(model, location, prefix or "", [], want_base=True)
                return name, match.taken
        except ConfigError as error:
            problems.append(str(error).removeprefix("init_from: "))
    why = "; ".join(problems) or "it names neither an init_from nor an adapter's base"
    raise ConfigError(f"--merge: the checkpoint left its base out, which is not found: {why}")
