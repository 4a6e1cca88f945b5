"""A Transformers fine-tune from start to end, with a tiny GPT-2 that the test makes."""

import json
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from harness import HF, ROOT, Child, assert_same_run, checkpoints, cli, fit, isolated, python, rows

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


TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SFT = (
    "init_from=chat",
    "params.data=chats.jsonl",
    "params.held_out=0.25",
    "params.sample_tokens=5",
    "params.frozen_dtype=float32",
    "params.lora={r: 2, target_modules: [q_proj, v_proj]}",
    "data={batch_size: 4, workers: 0, collate: {_target_: tpuloop.PadCollate, lengths: [24]}}",
    "train.precision=fp32",
    "optimizer.lr=0.02",
    "eval.every_steps=3",
    "checkpoint.every_steps=3",
    "log.every_steps=1",
)


def chat(number):
    turns = [("user", f"{number}+é?"), ("assistant", str(number) * 2)]
    return json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]})


def write_chat_model():
    import hf_jobs
    import transformers

    write_pretrained()
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny", chat_template=TEMPLATE)
    tokenizer.save_pretrained("chat")
    hf_jobs.model("llama", vocab_size=257, num_hidden_layers=1).save_pretrained("chat")


@pytest.fixture
def sft():
    """Starts the example as a script, in a folder to which it was copied."""
    isolated(write_chat_model, env=HF)
    Path("chats.jsonl").write_text("\n".join(map(chat, range(16))))
    for name in ("sft.py", "sft.yaml"):
        shutil.copy(ROOT / "examples" / name, ".")

    def start(*overrides, before=lambda: None):
        def script():
            before()
            sys.argv[1:] = [*SFT, *overrides]
            sys.path.insert(0, ".")
            runpy.run_path("sft.py", run_name="__main__")

        return Child(script, HF)

    return start


def held_out_loss(adapter):
    """Of the answers alone, by Transformers and PEFT."""
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("chat" if adapter else "run/export")
    model = peft.PeftModel.from_pretrained(model, "run/export") if adapter else model
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/export")
    losses = []
    for number in range(12, 16):
        prompt = tokenizer(f"u:{number}+é?<|endoftext|>a:")["input_ids"]
        answer = tokenizer(f"{number}{number}<|endoftext|>")["input_ids"]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        losses.append(model(torch.tensor([prompt + answer]), labels=labels).loss.item())
    return sum(losses) / len(losses)


@pytest.mark.xla
def test_sft_on_xla_exports_an_adapter_and_compiles_its_sample_once(sft):
    def count_compiles():

        def sync(engine, sync=tpuloop.Engine.sync):
            sync(engine)
            from tpuloop.backends.xla import private

            print("compiles", private.compiles())

        tpuloop.Engine.sync = sync

    result = sft("run_dir=run", "device=xla", before=count_compiles).wait().ok()
    assert "warning" not in result.err and result.out.count("Sample: ") == 2
    counts = re.findall(r"compiles (\d+)", result.out)
    assert len(counts) == 10 and len(set(counts[1:5])) == len(set(counts[5:])) == 1
    logged = rows(having="eval/loss")[-1]["eval/loss"]
    assert isolated(held_out_loss, True, env=HF) == pytest.approx(logged, rel=1e-5)


def test_sft_trains_all_weights_alike_from_an_untidy_file_and_after_a_kill(sft):
    sft("run_dir=run", "params.lora=null").wait().ok()
    logged = rows(having="eval/loss")[-1]["eval/loss"]
    assert isolated(held_out_loss, False, env=HF) == pytest.approx(logged, rel=1e-5)

    untidy = "\ufeff" + "\r\n\r\n".join(map(chat, range(16))) + "\r\n \r\n"
    Path("chats.jsonl").write_bytes(untidy.encode())

    def die_at_step_5():
        tpuloop.State.advance = lambda state, cursor, advance=tpuloop.State.advance: (
            os._exit(9) if state.step == 5 else advance(state, cursor)
        )

    killed = sft("run_dir=other", "params.lora=null", before=die_at_step_5).wait()
    assert killed.code == 9
    sft("run_dir=other", "params.lora=null").wait().ok()
    assert_same_run("run", "other")


def test_sft_scores_packed_chats_as_it_does_each_alone(sft):
    result = sft("run_dir=run", "params.pack=true", "data.collate.lengths=[24,48]").wait().ok()
    assert "Pack: 12 documents in 4 rows of 48 tokens" in result.out
    logged = rows(having="eval/loss")[-1]["eval/loss"]
    assert isolated(held_out_loss, True, env=HF) == pytest.approx(logged, rel=1e-5)


def test_sft_names_the_line_of_a_bad_row(sft):
    turn = {"role": "user", "content": "hi"}
    bad_rows = {
        '{"messages": [': "not JSON",
        '{"text": "hi"}': "it should be",
        json.dumps({"messages": [turn]}): "no turn with the role assistant",
        chat(10**12): "do not fit",
    }
    for row, why in bad_rows.items():
        Path("chats.jsonl").write_text(f"{chat(1)}\n\n{row}\n")
        result = sft().wait()
        assert result.code == 2 and re.match(f"error: chats.jsonl, line 3: .*{why}", result.err)
    assert "params.pakc is not one of" in sft("params.pakc=true").wait().err
    assert "should be a whole chat model" in sft("init_from=./nowhere").wait().err
    assert not Path("runs/sft/checkpoints").exists()
