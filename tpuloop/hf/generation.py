"""Generate text with tensors of fixed shapes, so that a TPU does not compile at each token."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache, StaticLayer

from tpuloop.errors import BadArgument
from tpuloop.hf import has_adapters, unwrapped
from tpuloop.hf.patches import TPUS
from tpuloop.hf.training import adapt_to_tpu

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_CACHE_NAMES = "cache", "past_key_values"  # in later and in earlier releases of Transformers
_LOOK_EVERY = 8  # tokens. A TPU waits while the host looks whether all rows have ended.
_LOWEST, _HALVINGS = 30.0, 24  # top_p's threshold is at most so far below the highest logit


class _Rows(NamedTuple):
    """What changes from token to token, beside the cache. No Python number does."""

    tokens: Tensor  # [rows, max_new_tokens]
    lengths: Tensor  # of the answers so far
    last: Tensor
    positions: Tensor  # of `last`
    ended: Tensor
    all_ended: Tensor


_FIELDS = len(_Rows.__annotations__)


@torch.no_grad()
def generate(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    eos_token_id: int | Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """The new tokens and their mask, each [rows, max_new_tokens], on the model's device.

    The mask is 1 up to and including the first end token. Prompts may be padded on either side.
    A temperature of 0 takes the likeliest token. With `parallel.shard`, all ranks must call it.
    """
    inner = _servable(model)
    _check_arguments(inner, input_ids, attention_mask, max_new_tokens, temperature, top_p)
    device, settings = inner.device, inner.generation_config
    ends = _end_tokens(settings.eos_token_id if eos_token_id is None else eos_token_id)
    padding = next(each for each in (settings.pad_token_id, *ends, 0) if each is not None)
    if device.type in TPUS:
        adapt_to_tpu(model, device.type)
    _sync(device)

    ids, mask, positions = _on_the_left(input_ids.to(device), attention_mask.to(device))
    is_empty = mask[:, -1:] == 0  # a row with no prompt gets no answer
    mask = F.pad(mask, (0, max_new_tokens), value=1)  # a causal model hides what is still to come
    count = inner.config.get_text_config(decoder=True).num_hidden_layers
    # Whole layers also where a window slides, whose own layers change their shapes as they fill.
    layers = [StaticLayer(mask.shape[1]) for _ in range(count)]
    offered = dict.fromkeys(_CACHE_NAMES, Cache(layers=layers)) | {"logits_to_keep": 1}
    options = {name: offered[name] for name in offered.keys() & _arguments(inner)}
    options |= {"attention_mask": mask, "use_cache": True}

    def advance(rows: _Rows, ids: Tensor, positions: Tensor) -> list[Tensor]:
        logits = model(input_ids=ids, position_ids=positions, **options).logits[:, -1:]
        last = torch.where(rows.ended, padding, _choose(logits.float(), temperature, top_p))
        places = torch.arange(max_new_tokens, device=device)
        tokens = torch.where(places == rows.lengths, last, rows.tokens)
        ended = functools.reduce(torch.logical_or, (last == end for end in ends), rows.ended)
        new = tokens, rows.lengths + ~rows.ended, last, positions[:, -1:] + 1, ended, ended.all()
        used = [layer for layer in layers if layer.is_initialized]
        return [*new, *(t for e in used for t in (e.keys, e.values, e.cumulative_length))]

    def next_token(state: list[Tensor]) -> list[Tensor]:
        rows, cached = _Rows(*state[:_FIELDS]), iter(state[_FIELDS:])
        for each in (layer for layer in layers if layer.is_initialized):
            each.keys, each.values, each.cumulative_length = (next(cached) for _ in range(3))
        return advance(rows, rows.last, rows.positions)

    # A model that train.compile has compiled would compile again for the cache, and may fail on it.
    with _in_eval_mode(model), torch.compiler.set_stance("force_eager"):
        zeros = torch.zeros_like(ids[:, :1])
        blank = zeros.expand(-1, max_new_tokens) + padding
        state = advance(_Rows(blank, zeros, zeros, zeros, is_empty, zeros), ids, positions)
        del ids, positions, zeros, blank, is_empty  # or XLA would keep them as results
        _sync(device)
        step, look_every = _repeated(next_token, device), _LOOK_EVERY if device.type != "cpu" else 1
        for done in range(1, max_new_tokens):
            rows = _Rows(*state[:_FIELDS])
            if ends and done % look_every == 0 and _on_all_ranks(model, bool(rows.all_ended.cpu())):
                break
            state = step(state)
    tokens, lengths = state[:2]
    return tokens, (torch.arange(max_new_tokens, device=device) < lengths).long()


def _end_tokens(given: Any) -> list[int]:
    try:
        return torch.as_tensor([] if given is None else given).long().flatten().tolist()
    except (TypeError, ValueError):
        raise BadArgument(f"eos_token_id should be a token's id, or some, not {given!r}") from None


def _on_the_left(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens with all padding before them, their mask and their positions."""
    width, real = ids.shape[1], mask != 0
    places = torch.arange(width, device=ids.device)
    last = (real * places).amax(1, keepdim=True)
    real, ids = (each.gather(1, (places + last + 1) % width) for each in (real.long(), ids.long()))
    before = (real[:, None] * (places < places[:, None])).sum(-1)  # a cumulative sum with no loop
    return ids * real, real, before  # padding may be an id that the model lacks


def _choose(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    logits = ((logits - logits.amax(-1, keepdim=True)) / temperature).log_softmax(-1)
    if top_p < 1:
        logits = logits.masked_fill(logits < _threshold(logits, top_p), -torch.inf)
    # The highest score plus Gumbel noise is a draw, and needs no sum over the vocabulary.
    uniform = torch.rand_like(logits).clamp(1e-20, 1 - 2**-24)
    return (logits - (-uniform.log()).log()).argmax(-1)


def _threshold(logs: Tensor, top_p: float) -> Tensor:
    """The highest at which the tokens above it hold `top_p`. By bisection, since a sort is slow."""
    chances, low = logs.exp(), logs.amax(-1, keepdim=True) - _LOWEST
    for halving in range(1, _HALVINGS + 1):
        middle = low + _LOWEST / 2**halving
        low = torch.where((chances * (logs >= middle)).sum(-1, keepdim=True) >= top_p, middle, low)
    return low


def _sync(device: torch.device) -> None:
    if device.type == "xla":
        sys.modules["torch_xla"].sync()


def _repeated(step: Callable[[list[Tensor]], list[Tensor]], device: torch.device) -> Any:
    if device.type != "xla":
        return step
    from tpuloop.backends.xla.repeat import Repeated

    return Repeated(step)


def _on_all_ranks(model: nn.Module, flag: bool) -> bool:
    """Ranks that hold shards of the model need each other for every token."""
    sharded = sys.modules.get("tpuloop.backends.sharded")
    return sharded.on_all_ranks(model, flag) if sharded else flag


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Not by eval() and train(), which the loop would take for a hook's choice of modes."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        vars(module)["training"] = False
    try:
        yield
    finally:
        for module in training:
            vars(module)["training"] = True


def _arguments(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def _servable(model: Any) -> Any:
    """The Transformers model in it."""
    inner = unwrapped(model) if isinstance(model, nn.Module) else None
    adapters = model.active_peft_config if has_adapters(model) else None
    if inner is None or not inner.can_generate() or inner.config.is_encoder_decoder:
        why = "it is not one of Transformers' causal language models, bare or in PEFT's wrapper"
    elif getattr(adapters, "is_prompt_learning", False):
        why = "its learned prompt changes the length of its input"
    elif getattr(adapters, "alora_invocation_tokens", None):
        why = "its adapters act only after tokens that they must see at each call"
    elif "position_ids" not in _arguments(inner) or _arguments(inner).isdisjoint(_CACHE_NAMES):
        why = "it does not take position_ids and a cache of keys and values"
    elif getattr(inner, "_is_stateful", False) or not _ATTENTION.issuperset(
        getattr(inner.config.get_text_config(decoder=True), "layer_types", None) or ()
    ):
        why = "it has layers that keep another state than keys and values"
    elif not inner._can_compile_fullgraph:  # GPT-Neo's window, for one, would be in the wrong place
        why = "Transformers does not declare it fit for a cache of fixed size"
    else:
        return inner
    name = type(model if inner is None else inner).__name__
    advice = " Use its own generate()." if inner is not None and inner.can_generate() else ""
    raise BadArgument(f"tpuloop.generate cannot serve {name}, since {why}.{advice}")


def _check_arguments(
    model: Any, ids: Any, mask: Any, new: Any, temperature: float, top_p: float
) -> None:
    shapes = [list(e.shape) if isinstance(e, Tensor) else type(e).__name__ for e in (ids, mask)]
    if not isinstance(ids, Tensor) or ids.dim() != 2 or 0 in ids.shape or shapes[0] != shapes[1]:
        raise BadArgument(
            "generate's input_ids and attention_mask should be tensors of one shape, [rows, "
            f"tokens], but they are {shapes[0]} and {shapes[1]}"
        )
    if not isinstance(new, int) or new < 1:
        raise BadArgument(f"max_new_tokens should be a whole number from 1 on, not {new!r}")
    if temperature is None or top_p is None or not (temperature >= 0 and 0 < top_p <= 1):
        raise BadArgument(
            f"the temperature should be 0 or more, and top_p above 0 and at most 1, but they are "
            f"{temperature} and {top_p}"
        )
    config = model.config.get_text_config(decoder=True)
    most = getattr(config, "max_position_embeddings", None)
    if not most or hasattr(config, "rope_parameters") or ids.shape[1] + new - 1 <= most:
        return
    # A TPU would repeat the last position, with no word. Only now is the mask worth reading.
    if (longest := mask.cpu().count_nonzero(1).max()) + new - 1 > most:
        raise BadArgument(
            f"prompts of {longest} tokens and {new} new ones do not fit the {most} positions "
            f"of {type(model).__name__}"
        )
