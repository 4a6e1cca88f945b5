"""Make a Transformers model ready to train, and feed it rows as `datasets` gives them."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tpuloop.data import batches
from tpuloop.data.batches import Collate
from tpuloop.data.padding import PadCollate
from tpuloop.errors import ConfigError, Error
from tpuloop.hf import has_adapters, is_unmodified, models_in, unwrapped
from tpuloop.hf.patches import (
    TPUS,
    balance_without_padding,
    checkpoint,
    fix_experts_shapes,
    patch_library,
    work_in_blocks,
)


def prepare(module: nn.Module, device_type: str) -> None:
    """Adapt the Transformers models in a module that is about to be placed."""
    models = models_in(module)
    for model in models:
        model.register_forward_pre_hook(_check_inputs, with_kwargs=True)
        balance_without_padding(model)
    if device_type in TPUS and models:
        adapt_to_tpu(module, device_type)


def adapt_to_tpu(module: nn.Module, device_type: str) -> None:
    """A second call changes nothing."""
    patch_library()
    models = models_in(module)
    for model in models:
        fix_experts_shapes(model)
        model.warn_if_padding_and_no_attention_mask = _do_nothing  # it looks at the tokens
        if getattr(model, "loss_type", "") is None:  # the default, which it would log in mid-graph
            model.loss_type = "ForCausalLM"
    for module in nn.ModuleList(models).modules():
        if hasattr(module, "_gradient_checkpointing_func"):
            module._gradient_checkpointing_func = checkpoint  # type: ignore[assignment]
        if device_type == "xla" and getattr(module, "use_kernels", False) is True:
            # On by default. The hub has none for XLA, and looking for them there raises.
            module.use_kernels = False  # type: ignore[assignment]


def _check_inputs(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Turn off a cache that nobody asked for, where it does harm."""
    if isinstance(kwargs.get("input_ids"), list) and is_unmodified(model):
        raise Error(
            "input_ids is a list, and the model needs a tensor. An engine with its own loss() gets "
            "batches as they were collated: set data.collate, as to tpuloop.PadCollate."
        )
    asked = any(kwargs.get(name) is not None for name in ("use_cache", "cache", "past_key_values"))
    if asked or not getattr(model.config, "use_cache", False):
        return None
    flags = "gradient_checkpointing", "recomputes_blocks"
    recomputes = model.training and any(getattr(model, flag, False) for flag in flags)
    if recomputes or _may_be_packed(kwargs):  # with a cache, packed documents see each other
        return args, {**kwargs, "use_cache": False}
    return None


def _may_be_packed(inputs: dict[str, Any]) -> bool:
    positions = inputs.get("position_ids")
    if positions is None or inputs.get("attention_mask") is not None:
        return False
    return positions.device.type in TPUS or bool((positions.diff() != 1).any())


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def check_can_recompute(model: Any) -> None:
    if has_adapters(model) and model.active_peft_config.peft_type == "PREFIX_TUNING":
        raise ConfigError(
            "prefix tuning keeps its prefix in the model's cache, which a layer that runs twice "
            "cannot use. Set train.recompute: false."
        )


def recompute_layers(module: nn.Module, device_type: str) -> bool:
    """Carry out `train.recompute: true`. False if no model here says what its blocks are."""
    models = models_in(module)
    modules = nn.ModuleList(models).modules()
    switches: list[Any] = [m for m in modules if hasattr(m, "gradient_checkpointing")]
    if not any(model.supports_gradient_checkpointing for model in models):
        return False
    for each in switches:  # as gradient_checkpointing_enable(), which a wrapper may lack
        each.gradient_checkpointing, each._gradient_checkpointing_func = True, checkpoint
    if device_type == "xla":
        for model in models:
            work_in_blocks(model)
    return bool(switches)


def turn_off_cache(module: nn.Module) -> None:
    """While it trains. A block that runs twice would add to the cache twice."""
    for model in models_in(module):
        model.recomputes_blocks = True


def adapt_collate(model: nn.Module, collate: Collate | None, keep_unused: bool) -> Collate | None:
    """`collate`, adapted to the arguments of the model's `forward`, if those are known."""
    inner = unwrapped(model)
    return (
        ModelInputs(inner, collate, keep_unused)
        if inner is not None and is_unmodified(inner)
        else None
    )


class ModelInputs:
    """A collate function around the job's own, for the default loss.

    `keep_unused` keeps the text and lists that the model has no argument for, for a hook to read.
    """

    def __init__(self, model: Any, collate: Collate | None, keep_unused: bool) -> None:
        self.collate, self._keep_unused = collate, keep_unused
        self._arguments = {*inspect.signature(model.forward).parameters, "shift_labels"}
        kind = type(model).__name__
        self._classifies = kind.endswith(("SequenceClassification", "ImageClassification"))
        self._problem = getattr(model.config, "problem_type", None)
        self._outputs = getattr(model.config, "num_labels", None)

    def __call__(self, samples: list[Any]) -> Any:
        if isinstance(samples[0], Mapping) and "labels" in samples[0]:
            samples = list(map(_masked, samples))
        is_ours = self.collate is None or isinstance(self.collate, PadCollate)
        if is_ours and isinstance(samples[0], Mapping):
            samples = [self._row(sample) for sample in samples]
        texts = {}
        if _is_transformers(self.collate) and isinstance(samples[0], Mapping):  # they take no text
            names = [k for k, v in samples[0].items() if isinstance(v, str) and "label" not in k]
            texts = {name: [sample[name] for sample in samples] for name in names}
            samples = [{k: v for k, v in sample.items() if k not in texts} for sample in samples]
        batch = self._join(samples)
        if not isinstance(batch, Mapping):
            return batch
        if _is_transformers(self.collate):
            _check_labels_are_kept(self.collate, samples, batch)
        batch = self._renamed({**batch, **texts} if texts and self._keep_unused else batch)
        if isinstance(names := batch.get("labels"), list) and isinstance(names[0], str):
            raise TypeError(
                f"the labels are text, such as {names[0]!r}, and the model needs numbers: "
                "see class_encode_column() in `datasets`"
            )
        if self._classifies and isinstance(labels := batch.get("labels"), Tensor):
            batch["labels"] = self._targets(labels)
        return batch

    def _row(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        row = {}
        for name, value in self._renamed(sample).items():
            if name in self._arguments:
                row[name] = torch.tensor(value) if _is_numbers(value) else value
            elif self._keep_unused or not isinstance(value, str | list | dict | None):
                row[name] = value
        return row

    def _join(self, samples: list[Any]) -> Any:
        collate = self.collate or batches.collate
        if self._classifies and isinstance(collate, PadCollate) and "labels" in samples[0]:
            return collate.without("labels")(samples)  # they are not one for each token
        return collate(samples)

    def _renamed(self, fields: Mapping[str, Any]) -> Any:
        if "label" not in fields or "labels" in fields or "label" in self._arguments:
            return fields
        return {"labels" if name == "label" else name: value for name, value in fields.items()}

    def _targets(self, labels: Tensor) -> Tensor:
        """Only single classes are integers. Python's floats would be collated as float64."""
        several = labels.dim() == 2 and labels.shape[1] == self._outputs != 1
        single = self._problem in (None, "single_label_classification") and self._outputs != 1
        if labels.is_floating_point():
            return labels.float() if labels.dtype is torch.float64 else labels
        return labels if single and not several else labels.float()


def _masked(sample: Mapping[str, Any]) -> Mapping[str, Any]:
    """The model takes no mask of what is scored, so that goes into the labels."""
    if not (masks := batches.loss_masks(sample)):
        return sample
    labels = torch.as_tensor(sample["labels"])
    for mask in masks:
        labels = labels.masked_fill(torch.as_tensor(mask) == 0, batches.UNSCORED)
    rest = {name: value for name, value in sample.items() if name not in batches.LOSS_MASKS}
    return {**rest, "labels": labels.tolist() if isinstance(sample["labels"], list) else labels}


def _check_labels_are_kept(collate: Any, samples: list[Any], batch: Mapping[str, Any]) -> None:
    """Some collators make new labels from the tokens, and so would score the prompts."""
    if getattr(collate, "mlm", True) or not all("labels" in sample for sample in samples):
        return
    labels = [torch.as_tensor(sample["labels"]) for sample in samples]
    pairs = zip(labels, batch["labels"], strict=True)
    if any(
        (new[: len(old)][old == batches.UNSCORED] != batches.UNSCORED).any() for old, new in pairs
    ):
        raise TypeError(
            f"{type(collate).__name__} replaces the samples' labels, and so scores tokens that "
            "they leave out. Use tpuloop.PadCollate, or for packed rows no data.collate."
        )


def _is_transformers(collate: Any) -> bool:
    return str(getattr(collate, "__module__", "")).startswith("transformers.")


def _is_numbers(value: Any) -> bool:
    """Whether it is a list of numbers, or of such lists."""
    if not (isinstance(value, list) and value):
        return False
    return isinstance(value[0], int | float) or _is_numbers(value[0])
