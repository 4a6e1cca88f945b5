"""All that knows about Transformers and PEFT. Neither is imported unless the job has done so."""

from pathlib import Path

from torch import nn

from tpuloop.checkpoint.read import Checkpoint
from tpuloop.data.source import Collate
from tpuloop.hf.models import has_adapters, is_unmodified, models_in, unwrapped


def prepare(module: nn.Module, device_type: str) -> None:
    """Adapt the Transformers models in a module that is about to be placed."""
    if models := models_in(module):
        from tpuloop.hf.forward import prepare_all

        prepare_all(models, device_type)


def recompute_blocks(module: nn.Module, device_type: str) -> bool:
    """Carry out `train.recompute: true`. False if no model here says what its blocks are."""
    if not (models := models_in(module)):
        return False
    from tpuloop.hf.memory import recompute_layers

    return recompute_layers(models, device_type)


def feeding(model: nn.Module, collate: Collate | None, keep_unused: bool) -> Collate | None:
    """`collate`, adapted to the arguments of the model's `forward`, if those are known."""
    if (inner := unwrapped(model)) is None or not is_unmodified(inner):
        return None
    from tpuloop.hf.inputs import ModelInputs

    return ModelInputs(inner, collate, keep_unused)


def write_configs(model: nn.Module, init_from: str | None, folder: Path) -> None:
    """Write the files that an export needs beside the weights, unless they are there."""
    if has_adapters(model) or unwrapped(model) is not None:
        from tpuloop.hf.configs import write

        write(model, init_from, folder)


def recall_origin(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Take from a checkpoint what init_from told an earlier launch. This one does not read it."""
    if unwrapped(model) is not None:
        from tpuloop.hf.configs import recall

        recall(model, checkpoint)


def turn_off_cache(module: nn.Module) -> None:
    """While it trains. A block that runs twice would add to the cache twice."""
    for model in models_in(module):
        model.recomputes_blocks = True


def simplify(copy: nn.Module) -> None:
    """Make a copy on the meta device ready to have its FLOPs counted."""
    if models_in(copy):
        from tpuloop.hf.dry_run import simplify_all

        simplify_all(copy)


def lets_documents_meet(model: nn.Module) -> bool:
    """Whether it is a Transformers model in which the documents of a packed row see each other."""
    if (inner := unwrapped(model)) is None or not is_unmodified(inner):
        return False
    from tpuloop.hf.dry_run import separates_documents

    return not separates_documents(inner)
