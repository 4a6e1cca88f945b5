"""From rows as `datasets` gives them to the arguments of a Transformers model."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tpuloop.data import source
from tpuloop.data.padding import PadCollate


class ModelInputs:
    """A collate function around the job's own, for the default loss.

    `keep_unused` keeps the text and lists that the model has no argument for, for a hook to read.
    """

    def __init__(self, model: Any, collate: source.Collate | None, keep_unused: bool) -> None:
        self.collate, self._keep_unused = collate, keep_unused
        self._arguments = {*inspect.signature(model.forward).parameters, "shift_labels"}
        kind = type(model).__name__
        self._classifies = kind.endswith(("SequenceClassification", "ImageClassification"))
        self._problem = getattr(model.config, "problem_type", None)
        self._outputs = getattr(model.config, "num_labels", None)

    def __call__(self, samples: list[Any]) -> Any:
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
        collate = self.collate or source.collate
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


def _is_transformers(collate: Any) -> bool:
    return str(getattr(collate, "__module__", "")).startswith("transformers.")


def _is_numbers(value: Any) -> bool:
    """Whether it is a list of numbers, or of such lists."""
    if not (isinstance(value, list) and value):
        return False
    return isinstance(value[0], int | float) or _is_numbers(value[0])
