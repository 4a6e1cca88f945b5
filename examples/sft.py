"""Fine-tune a chat model, print its answer to a held-out chat at each eval, and export it.

python sft.py       # with sft.yaml and your chats.jsonl beside it
PeftModel.from_pretrained(base, "runs/sft/export")
"""

import os
import sys
from pathlib import Path

import torch

import tpuloop
import tpuloop.cli


class Sft(tpuloop.Engine):
    def build_dataset(self, split):
        dataset = super().build_dataset(split)
        if split == "eval":
            self.held_out = dataset.dataset if isinstance(dataset, tpuloop.Pack) else dataset
        return dataset

    def summarize(self, values):
        chat, tokenizer = self.held_out[-1], self.held_out.tokenizer
        prompt = chat["input_ids"][: next(n for n, t in enumerate(chat["labels"]) if t != -100)]
        ids, count = torch.tensor([prompt]), self.config.params["sample_tokens"]
        tokens, mask = tpuloop.generate(self.state.model, ids, torch.ones_like(ids), count)
        answer = tokenizer.decode(tokens.cpu()[mask.cpu() == 1], skip_special_tokens=True)
        if self.rank == 0:
            print(f"Prompt: {tokenizer.decode(prompt)[-200:]!r}\nSample: {answer!r}")
        return super().summarize(values)


if __name__ == "__main__":
    path = Path(__file__).with_suffix(".yaml")
    tpuloop.main(Sft, path)  # it returns only if the run has finished
    config = tpuloop.Engine(path, *sys.argv[1:]).config
    run, step = config.run_dir, "best" if config.eval.best else "latest"
    if os.environ.get("RANK", "0") == "0":
        sys.exit(tpuloop.cli.main(["export", run, f"{run}/export", "--step", step, "--force"]))
