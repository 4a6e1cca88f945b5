"""Tiny Transformers models and their data. Only processes with harness.HF may import this."""

import contextlib
import io

import peft
import tokenizers
import torch
import transformers as tf
from harness import config

import tpuloop
from tpuloop.cli import main

BODY = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
BODY |= {"num_attention_heads": 2}
DECODER = {**BODY, "vocab_size": 50, "num_key_value_heads": 1, "head_dim": 8}
IMAGE = {"image_size": 8, "patch_size": 4}
TOKENS = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}

FAMILIES = {
    "llama": (tf.LlamaForCausalLM, {**DECODER, "tie_word_embeddings": True}),
    "qwen": (tf.Qwen3ForCausalLM, DECODER),
    "gemma": (tf.Gemma3ForCausalLM, {**DECODER, "sliding_window": 4, "sliding_window_pattern": 2}),
    "gpt2": (
        tf.GPT2LMHeadModel,
        {**TOKENS, "n_embd": 16, "n_layer": 2, "n_head": 2}
        | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    ),
    "bert": (
        tf.BertForSequenceClassification,
        {**BODY, "vocab_size": 50, "num_labels": 3}
        | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    ),
    "t5": (
        tf.T5ForConditionalGeneration,
        {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
        | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
    "vit": (tf.ViTForImageClassification, {**BODY, **IMAGE, "num_labels": 3}),
    "swin": (
        tf.SwinForImageClassification,
        {**IMAGE, "embed_dim": 8, "depths": [1]} | {"num_heads": [2], "window_size": 2},
    ),
    "neox": (tf.GPTNeoXForCausalLM, {**BODY, "vocab_size": 50}),
    "mixtral": (tf.MixtralForCausalLM, {**DECODER, "num_local_experts": 11}),
    "qwen-moe": (
        tf.Qwen3MoeForCausalLM,
        {**DECODER, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    ),
    "llava": (
        tf.LlavaForConditionalGeneration,
        {"text_config": {**DECODER, "model_type": "llama"}, "image_token_index": 49}
        | {"vision_config": {**BODY, **IMAGE, "model_type": "clip_vision_model"}},
    ),
}


def model(family, **settings):
    kind, sizes = FAMILIES[family]
    return kind(kind.config_class(**{**sizes, **settings}))


PLAIN = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def tokenizer(template=PLAIN):
    """One token for each byte, and one for each role."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    made = tf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<pad>", chat_template=template
    )
    made.add_tokens(["<system>", "<user>", "<assistant>", "<tool>"], special_tokens=True)
    return made


def write_chat_model(folder="chat", family="llama"):
    tokenizer().save_pretrained(folder)
    torch.manual_seed(0)
    model(family, vocab_size=262, num_hidden_layers=1, initializer_range=0.3).save_pretrained(
        folder
    )


def lora(base, **settings):
    is_causal = type(base).__name__.endswith("CausalLM")
    usual = {"r": 2, "task_type": "CAUSAL_LM" if is_causal else "SEQ_CLS"}
    return peft.get_peft_model(base, peft.LoraConfig(**{**usual, **settings}))


def rows(family, padded=True, count=11, length=8):
    """As `datasets` gives them: plain lists, and columns that the model does not take."""
    draw = torch.Generator().manual_seed(count)
    result = []
    for n in range(count):
        size = length - n % 4 * padded
        ids = torch.randint(2, 48, (size,), generator=draw).tolist()
        row = {"input_ids": ids, "labels": ids, "text": f"row {n}"}
        if padded:
            row["attention_mask"] = [1] * size
        if family == "t5":
            row["labels"] = ids[::-1]
        if family in ("vit", "swin"):
            row = {"pixel_values": torch.rand(3, 8, 8, generator=draw).tolist()}
        if family in ("bert", "vit", "swin"):
            row = {**{k: v for k, v in row.items() if k != "labels"}, "label": n % 2}
        result.append(row)
    return result


def settings(build, data, **changes):
    """A job with the default engine. SGD, so that a wrong gradient shows in the weights."""
    pads = "attention_mask" in data[0]
    usual = {
        "engine": None,
        "model": {"_target_": build},
        "data__train": {"_target_": lambda: data},
        "data__eval": {"_target_": lambda: data},
        "data__batch_size": 4,
        "data__collate": {"_target_": "tpuloop.PadCollate", "lengths": [8]} if pads else None,
        "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.3},
        "scheduler": None,
        "train__steps": 4,
    }
    return config(**{**usual, **changes})


def fit(build, data, **changes):
    return tpuloop.Engine(settings(build, data, **changes)).fit()


def command(*arguments):
    """The exit status and all the output of a command, in this process."""
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        return main(list(arguments)), text.getvalue()


def logits(trained, family="llama"):
    row = rows(family, padded=False)[0]
    name = "pixel_values" if "pixel_values" in row else "input_ids"
    with torch.no_grad():
        return trained.eval()(**{name: torch.tensor([row[name]])}).logits
