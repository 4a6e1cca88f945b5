"""Find out by a comparison whether packed documents reach each other in the job's model."""

from typing import Any

import torch
from torch import Tensor, nn

from tpuloop.backends.base import Backend
from tpuloop.data.batches import UNSCORED
from tpuloop.data.feed import Feed
from tpuloop.data.pack import Pack
from tpuloop.data.seeding import Purpose
from tpuloop.errors import ConfigError, brief
from tpuloop.process import warn_once
from tpuloop.training.defaults import field
from tpuloop.values import map_leaves

_TOKENS = 8  # of each document, at most
# Of the logits' size. Rounding alone differs where tokens share a product, as an expert's do.
_ROUNDING = {4: 3e-5, 2: 0.06}  # by the bytes of a weight


def check_apart(
    model: nn.Module, pack: Pack, feed: Feed, backend: Backend, any_length: bool
) -> None:
    """Two rows differ only in their first document. The second's logits must be equal in both."""
    document = pack.longest_document()
    size = min(_TOKENS, len(document), pack.length // 2)
    first, second = document[-size:], document[:size]
    # The last token stays, since a model may find the end of a document by it.
    other = torch.cat([(first[:-1] - 1).abs(), first[-1:]])
    length = 2 * size if any_length and feed.collate is None else pack.length
    rows = [pack.row([(each, each), (second, second)], length) for each in (first, other)]
    try:
        batch = feed.train_source(len(rows)).join(rows, [0, 1], Purpose.COLLATE, 0)
        scores = _scores(model, batch, size, backend)
    except Exception as error:  # the first step will say what is wrong, if anything is
        why = brief(error).splitlines()[0]
        warn_once(f"could not check that the model keeps packed documents apart: {why}")
        return
    if scores.dim() > 2:  # a collator may have joined the rows, and PEFT may add tokens in front
        scores = scores.reshape(2, -1, scores.shape[-1])[:, size - length :][:, :size]
    one, two = backend.device.read([scores])[0].float()
    narrow = any(each.element_size() < 4 for each in model.parameters())
    differs = (one - two).abs().mean(-1) > _ROUNDING[2 if narrow else 4] * one.abs().mean()
    if backend.group.all_max([bool(differs.any())])[0]:
        advice = "Remove data.collate, which packed rows do not need, or" if feed.collate else "So"
        raise ConfigError(
            f"in a row of tpuloop.Pack, a document changes what {type(model).__name__} predicts "
            "for the next one: it does not keep them apart by their position_ids. "
            f"{advice} do without Pack, and pad with tpuloop.PadCollate."
        )


@torch.no_grad()
def _scores(model: nn.Module, batch: Any, size: int, backend: Backend) -> Tensor:
    """The logits, or from a model that gives none, each row's loss on its second document."""

    def run(batch: Any) -> Any:
        backend.layout.begin_micro_batch()
        output = model(
            **map_leaves(dict(batch), Tensor, lambda t: t.to(backend.device.torch_device))
        )
        backend.layout.release()
        return output

    if isinstance(logits := field(run(batch), "logits"), Tensor):
        return logits
    batch["labels"][:, :size] = UNSCORED
    rows = [map_leaves(batch, Tensor, lambda each, n=n: each[n : n + 1]) for n in range(2)]
    return torch.stack([field(run(row), "loss").reshape(1) for row in rows])
