"""Fine-tune a causal language model from Transformers on a text file.

    python causal_lm.py params.text=my_book.txt params.model=distilbert/distilgpt2
    tpuloop export runs/causal-lm my-model      # from_pretrained("my-model") then works anywhere

With no text it trains on the language reference that comes with Python.
"""

import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tpuloop

CONFIG = {
    "run_dir": "runs/causal-lm",
    "data": {"batch_size": 8, "collate": {"_target_": "tpuloop.PadCollate", "lengths": [128]}},
    "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-4, "weight_decay": 0.01},
    "scheduler": {"_target_": "tpuloop.WarmupDecay", "warmup_steps": 10},
    "train": {
        "steps": 200,
        "accumulate": 2,
        "clip_norm": 1.0,
        "precision": "bf16",
        "compile": "auto",
    },
    "eval": {"every_steps": 50, "best": "eval/loss"},
    "params": {"model": "distilbert/distilgpt2", "text": None, "length": 128, "held_out": 0.05},
}


class CausalLM(tpuloop.Engine):
    def build_dataset(self, split):
        params = self.config.params
        if split == "train":
            self.tokenizer = AutoTokenizer.from_pretrained(params["model"])
            ids = self.tokenizer(read(params["text"]), verbose=False)["input_ids"]
            blocks = torch.tensor(ids, dtype=torch.long).split(params["length"])
            self.blocks = [{"input_ids": b, "labels": b} for b in blocks if len(b) > 1]
        cut = len(self.blocks) - math.ceil(len(self.blocks) * params["held_out"])
        return self.blocks[:cut] if split == "train" else self.blocks[cut:]

    def build_model(self):
        # Trained weights stay fp32: train.precision makes the arithmetic bf16.
        return AutoModelForCausalLM.from_pretrained(self.config.params["model"], dtype="float32")

    def setup(self):
        self.state.ignore("tokenizer", "blocks")  # each launch reads them again

    def build_optimizer(self, model):
        matrices = [p for p in model.parameters() if p.dim() > 1]
        biases_and_norms = [p for p in model.parameters() if p.dim() <= 1]
        groups = [{"params": matrices}, {"params": biases_and_norms, "weight_decay": 0.0}]
        return tpuloop.instantiate(self.config.optimizer, groups)

    def summarize(self, values):
        loss = super().summarize(values)["loss"]
        return {"loss": loss, "perplexity": math.exp(loss)}

    def save_extras(self, folder):
        self.tokenizer.save_pretrained(folder)


def read(path):
    if path is None:
        return "\n".join(dict.fromkeys(topics.values()))
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise tpuloop.ConfigError(f"params.text should be a UTF-8 file: {error}") from None


if __name__ == "__main__":
    tpuloop.main(CausalLM, CONFIG)
