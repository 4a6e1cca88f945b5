"""Chats: its losses against TRL's, and what a large file costs."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(USE_TORCH_XLA="0", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

import tpuloop

STEPS, LENGTH, RATE, ROUNDS = 10, 128, 1e-3, 5
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
WORDS = [f"w{number}" for number in range(500)]


def write_tiny_model(folder):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=WORDS[0]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<pad>", chat_template=TEMPLATE
    )
    tokenizer.add_tokens(["<user>", "<assistant>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.2, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def chats(count, most_words):
    draw = random.Random(0)
    for _ in range(count):
        roles = ["user", "assistant"] * draw.randint(1, 2)
        texts = (" ".join(draw.choices(WORDS, k=draw.randint(1, most_words))) for _ in roles)
        yield {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]}


def with_lora(name):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    return peft.get_peft_model(base, lora)


def loss_gap(name, packed, folder):
    """The two put packed rows in different orders, so there each step takes them all."""
    rows = list(chats(6 if packed else 2 * STEPS, 3))
    options = trl.SFTConfig(
        output_dir=f"{folder}/trl",
        max_steps=STEPS,
        max_length=LENGTH,
        per_device_train_batch_size=len(rows) if packed else 2,
        packing=packed,
        assistant_only_loss=True,
        train_sampling_strategy="sequential",
        shuffle_dataset=False,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    trainer = trl.SFTTrainer(
        with_lora(name), options, None, datasets.Dataset.from_list(rows), None, tokenizer
    )
    trainer.train()
    theirs = [row["loss"] for row in trainer.state.log_history if "loss" in row]

    data = tpuloop.Chats(rows, name, LENGTH)
    data = tpuloop.Pack(data, LENGTH) if packed else data
    pad = None if packed else {"_target_": "tpuloop.PadCollate", "lengths": [96, LENGTH]}
    config = {
        "run_dir": f"{folder}/{packed}",
        "device": "cpu",
        "model": {"_target_": lambda: with_lora(name)},
        "data": {"train": {"_target_": lambda: data}, "collate": pad, "shuffle": False},
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": RATE, "weight_decay": 0.0},
        "train": {"steps": STEPS, "clip_norm": 1.0},
        "checkpoint": {"frozen": False},
        "log": {"every_steps": 1},
    }
    config["data"]["batch_size"] = len(data) if packed else 2
    tpuloop.Engine(config).fit()
    return largest_gap(config["run_dir"], theirs)


def largest_gap(run, theirs):
    logged = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    ours = [row["train/loss"] for row in logged if "train/loss" in row]
    return max(abs(one - other) for one, other in zip(ours, theirs, strict=True))


def launch(folder, count, steps):
    """The seconds and the peak memory of a launch that takes one step."""
    source = Path(folder, f"{count}.jsonl")
    if not source.exists():
        with source.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in chats(count, 30))
    model = {"_target_": "transformers.AutoModelForCausalLM.from_pretrained"}
    train = {"_target_": "tpuloop.Chats", "source": str(source), "tokenizer": f"{folder}/tiny"}
    pack = {"_target_": "tpuloop.Pack", "dataset": {**train, "length": LENGTH}, "length": LENGTH}
    config = {
        "run_dir": f"{folder}/run-{count}",
        "device": "cpu",
        "model": {**model, "_args_": [f"{folder}/tiny"]},
        "data": {"train": pack, "batch_size": 4},
        "optimizer": {"_target_": "torch.optim.AdamW"},
        "train": {"steps": steps},
    }
    Path(folder, "job.yaml").write_text(json.dumps(config))
    peak = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    code = f"import tpuloop; tpuloop.Engine({f'{folder}/job.yaml'!r}).fit(); {peak}"
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, check=True, timeout=3600
    )
    return time.perf_counter() - began, int(done.stdout.split()[-1])


def measure():
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_SCRATCH")) as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        tiny = write_tiny_model(Path(folder, "tiny"))
        gaps = [loss_gap(tiny, packed, folder) for packed in (False, True)]
        small, _, large = (launch(folder, count, 1)[1] for count in (100, 10**5, 10**6))
        times = [[launch(folder, n, 2 + step)[0] for n in (10**5, 100)] for step in range(ROUNDS)]
    relaunch = statistics.median(many / few for many, few in times)
    return [
        ("largest gap to TRL's first 10 losses, padded", "", gaps[0], "<=", 1e-4),
        ("the same, packed", "", gaps[1], "<=", 1e-4),
        ("time of a relaunch on 100,000 packed chats", "100 chats", relaunch, "<=", 1.2),
        (
            "peak memory of a first launch on 10^6 packed chats",
            "100 chats",
            large / small,
            "<=",
            1.2,
        ),
    ]
