"""Find out by a comparison whether packed documents reach each other in the job's model."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, nn

from tpuloop.backends.base import Backend
from tpuloop.data import packs_of
from tpuloop.data.batches import UNSCORED
from tpuloop.data.feed import Feed
from tpuloop.data.pack import Pack
from tpuloop.data.seeding import Purpose
from tpuloop.errors import ConfigError, brief
from tpuloop.hf import unwrapped
from tpuloop.process import warn_once
from tpuloop.state import is_overridden
from tpuloop.training.defaults import field
from tpuloop.training.evaluate import eval_mode
from tpuloop.values import map_leaves

_TOKENS = 8  # of each document, at most
# Rounding alone differs where tokens share a product, as an expert's do. So a difference counts
# only if it is this share of the logits, and so many times what another row's change brings about.
_LEAST, _TIMES_NOISE = 3e-5, 4


def check_packing(engine: Any, feeds: list[Feed], backend: Backend) -> None:
    """Only where it is known how the model is called: by the default loss, or as Transformers'."""
    model = engine.state.model
    is_known = unwrapped(model) is not None
    if not is_known and is_overridden(engine, "loss", "update"):
        return
    for feed in {id(feed.collate): feed for feed in reversed(feeds)}.values():
        with eval_mode([model]):
            _check_apart(model, packs_of(feed.dataset)[0], feed, backend, any_length=is_known)


def _check_apart(
    model: nn.Module, pack: Pack, feed: Feed, backend: Backend, any_length: bool
) -> None:
    """Two batches differ only in the first document of the first row. The next must not see it."""
    document = pack.longest_document()
    size = min(_TOKENS, len(document), pack.length // 2)
    first, second = document[-size:], document[:size]
    # The last token stays, since a model may find the end of a document by it.
    other = torch.cat([(first[:-1] - 1).abs(), first[-1:]])
    length = 2 * size if any_length and feed.collate is None else pack.length
    row, changed = (pack.row([(each, each), (second, second)], length) for each in (first, other))
    source, scores = feed.train_source(2), []
    try:
        for rows in ([row, row], [changed, row]):
            batch = source.join(copy.deepcopy(rows), [0, 0], Purpose.COLLATE, 0)
            scores += backend.device.read([_scores(model, batch, size, length, backend)])
    except Exception as error:  # the first step will say what is wrong, if anything is
        why = brief(error).splitlines()[0]
        warn_once(f"could not check that the model keeps packed documents apart: {why}")
        return
    seen, noise = (scores[0].float() - scores[1].float()).abs().mean(-1).amax(-1)
    differs = seen > _LEAST * scores[0].float().abs().mean() + _TIMES_NOISE * noise
    if backend.group.all_max([bool(differs)])[0]:
        advice = "Remove data.collate, which packed rows do not need, or" if feed.collate else "So"
        raise ConfigError(
            f"in a row of tpuloop.Pack, a document changes what {type(model).__name__} predicts "
            "for the next one: it does not keep them apart by their position_ids. "
            f"{advice} do without Pack, and pad with tpuloop.PadCollate."
        )


@torch.no_grad()
def _scores(model: nn.Module, batch: Any, size: int, length: int, backend: Backend) -> Tensor:
    """For each row, the logits of its second document, or its loss if the model gives none."""

    def run(batch: Any) -> Any:
        backend.layout.begin_micro_batch()
        output = model(
            **map_leaves(dict(batch), Tensor, lambda t: t.to(backend.device.torch_device))
        )
        backend.layout.release()
        return output

    if isinstance(logits := field(run(batch), "logits"), Tensor):
        # A collator may have joined the rows, and PEFT may have put tokens in front.
        return logits.reshape(2, -1, logits.shape[-1])[:, size - length :][:, :size]
    batch["labels"][:, :size] = UNSCORED
    rows = [map_leaves(batch, Tensor, operator.itemgetter(slice(n, n + 1))) for n in range(2)]
    return torch.stack([field(run(row), "loss").reshape(1, 1) for row in rows])
