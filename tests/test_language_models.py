"""A Transformers fine-tune from start to end, with a tiny GPT-2 that the test makes."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from harness import ROOT, checkpoints, cli, fit, isolated, python, rows

import tpuloop
from tpuloop.config.loader import load_config

NO_XLA = {"USE_TORCH_XLA": 0}


def tiny_gpt2():
    import transformers

    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "vocab_size": 257}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=256, eos_token_id=256)
    )


def write_pretrained():
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: n for n, token in enumerate([*alphabet, "<|endoftext|>"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("tiny")
    tiny_gpt2().save_pretrained("tiny")


USE_ELSEWHERE = """
import json, sys
sys.modules.update(tpuloop=None, torch_xla=None)
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("out").eval()
tokenizer = transformers.AutoTokenizer.from_pretrained("out")
blocks = torch.tensor(tokenizer(open("text.txt").read())["input_ids"]).split(32)[-4:]
total = sum(model(b[None], labels=b[None]).loss.item() * (len(b) - 1) for b in blocks)
said = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=5, min_new_tokens=5)
tied = model.lm_head.weight is model.transformer.wte.weight
print(json.dumps([total / sum(len(b) - 1 for b in blocks), tied, said.shape[1]]))
"""


@pytest.mark.xla
def test_a_sharded_fine_tune_on_xla_exports_a_model_that_needs_neither():
    isolated(write_pretrained, env=NO_XLA)
    Path("text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 50)
    for name in ("causal_lm.py", "causal_lm.yaml"):
        shutil.copy(ROOT / "examples" / name, ".")
    small = (
        "params.model=tiny",
        "params.text=text.txt",
        "params.length=32",
        "data.collate.lengths=[32]",
    )
    settings = "train.steps=12", "optimizer.lr=0.02", "eval.every_steps=6", "train.compile=true"
    layout = "device=xla", "parallel.shard=true", "run_dir=run"
    result = cli("train", "causal_lm.yaml", *small, *settings, *layout, env={"CPU_NUM_DEVICES": 2})
    assert "warning" not in result.ok().err

    early, late = rows(having="eval/perplexity")
    assert late["eval/perplexity"] < early["eval/perplexity"] < 257
    decays = [group["weight_decay"] for group in tpuloop.load("run")["optimizer"]["param_groups"]]
    assert decays == [0.01, 0.0] and len(checkpoints()) == 2
    for folder in checkpoints():
        assert {"config.json", "tokenizer_config.json"} < {path.name for path in folder.iterdir()}

    cli("export", "run", "out", "--step", "best").ok()
    loss, tied, tokens = json.loads(python("-c", USE_ELSEWHERE, env=NO_XLA).ok().out)
    assert loss == pytest.approx(late["eval/loss"], rel=5e-3)  # the run's eval was in bf16
    assert tied and tokens == 3 + 5


def test_the_example_and_its_config_agree():
    def settings():
        return runpy.run_path(str(ROOT / "examples/causal_lm.py"))["CONFIG"]

    from_file = load_config(ROOT / "examples/causal_lm.yaml", "engine=null")
    assert from_file == load_config(isolated(settings, env=NO_XLA))


def sentences():
    ids = [torch.arange(2 + n % 7) * (n + 1) % 256 for n in range(11)]
    return [{"input_ids": each, "attention_mask": each * 0 + 1, "labels": each} for each in ids]


def test_the_default_hooks_weigh_a_transformers_loss_by_its_scored_tokens():
    def train():
        import peft

        def with_adapters():
            return peft.get_peft_model(
                tiny_gpt2(), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
            )

        data = {"_target_": sentences}
        collate = {"_target_": "tpuloop.PadCollate", "lengths": [4, 8]}
        changes = {"data__train": data, "data__eval": data, "data__collate": collate}
        changes |= {"model": {"_target_": with_adapters}, "checkpoint__frozen": False}
        fit("train.steps=2", **changes)
        state = fit("train.steps=4", **changes)
        model, count = state.model.eval(), sum(len(each["labels"]) - 1 for each in sentences())
        each = [
            model(**{k: v[None] for k, v in row.items()}).loss * (len(row["labels"]) - 1)
            for row in sentences()
        ]
        return state.metrics["eval/loss"], sum(each).item() / count

    reported, expected = isolated(train, env=NO_XLA)
    assert reported == pytest.approx(expected, rel=1e-5)
    assert all("lora" in name for name in tpuloop.load("run")["model"])
