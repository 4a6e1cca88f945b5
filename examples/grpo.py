"""Group relative policy optimization (Shao et al., 2024), on rows with a prompt and its answer.

python grpo.py      # with grpo.yaml and your problems.jsonl beside it
tpuloop export runs/grpo adapter

The model answers each prompt several times, and learns towards those answers that `reward` scores
above the others. It never trains on a row's own answer, which only `reward` sees.
"""

import difflib
from pathlib import Path

import torch
import torch.nn.functional as F

import tpuloop


def reward(answer, expected):
    """1 for the expected answer. A near one earns a part, so that there is something to climb."""
    return difflib.SequenceMatcher(None, answer.strip(), expected.strip()).ratio()


class Grpo(tpuloop.Engine):
    def build_dataset(self, split):
        chats = super().build_dataset(split)
        if split == "train":
            self.tokenizer = chats.tokenizer
        return None if chats is None else Problems(chats)

    def setup(self):
        self.state.ignore("tokenizer")
        self.temperature = self.config.params["temperature"]
        if self.config.params["group"] < 2 or self.temperature <= 0:
            raise tpuloop.ConfigError("GRPO needs a group of 2 or more, and a temperature above 0")
        if self.config.data.collate.get("side") != "left":
            raise tpuloop.ConfigError("answers follow their prompts: set data.collate.side to left")

    def save_extras(self, folder):
        self.tokenizer.save_pretrained(folder)

    def answer(self, batch, temperature):
        """The model's tokens and their mask, and each row's text beside the expected one."""
        prompts = batch["input_ids"], batch["attention_mask"]
        count = self.config.params["max_new_tokens"]
        tokens, mask = tpuloop.generate(self.state.model, *prompts, count, temperature)
        rows = [row[kept == 1] for row, kept in zip(tokens.cpu(), mask.cpu(), strict=True)]
        rows += [row[row >= 0] for row in batch["labels"].cpu()]
        texts = self.tokenizer.batch_decode(rows, skip_special_tokens=True)
        return tokens, mask, list(zip(texts[: len(tokens)], texts[len(tokens) :], strict=True))

    def prepare(self, batch):
        """Plain Python, so that the step after it needs no text, and can be replayed."""
        group = self.config.params["group"]
        batch = {name: rows.repeat_interleave(group, 0) for name, rows in batch.items()}
        tokens, mask, pairs = self.answer(batch, self.temperature)
        rewards = torch.tensor([float(reward(*pair)) for pair in pairs]).view(-1, group)
        self.log(reward=rewards.mean())
        above = rewards - rewards.mean(1, keepdim=True)
        return {
            "input_ids": torch.cat([batch["input_ids"], tokens], 1),
            "attention_mask": torch.cat([batch["attention_mask"], mask], 1),
            "answer_mask": mask,
            "advantages": (above / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1),
        }

    def loss(self, batch):
        """A rollout is trained on once, by the weights that made it, so no ratio needs clipping."""
        ids, seen, mask = batch["input_ids"], batch["attention_mask"], batch["answer_mask"]
        count = mask.shape[1]
        padding = (1 - seen[:, :-count]).sum(1, keepdim=True)
        positions = (torch.arange(ids.shape[1], device=ids.device) - padding).clamp(min=0)
        inputs = {"input_ids": ids, "attention_mask": seen, "position_ids": positions}
        logits = self.state.model(**inputs, logits_to_keep=count + 1, use_cache=False).logits
        logits = logits[:, :-1].flatten(0, 1).float() / self.temperature
        logprobs = -F.cross_entropy(logits, ids[:, -count:].flatten(), reduction="none")
        ratios = (logprobs - logprobs.detach()).exp().view_as(mask)
        return {
            "loss": -(ratios * batch["advantages"] * mask).sum() / mask.sum(),
            "weight": mask.sum(),
        }

    def metrics(self, batch):
        *_, pairs = self.answer(batch, temperature=0.0)
        rewards = torch.tensor([float(reward(*pair)) for pair in pairs])
        return {"reward": rewards, "solved": (rewards == 1).float()}


class Problems(torch.utils.data.Dataset):
    """Each chat up to its first answer, and that answer's tokens as `labels`."""

    def __init__(self, chats):
        if "chosen" in chats[0]:
            raise tpuloop.ConfigError("GRPO needs rows with one answer, not chosen and rejected")
        self.chats = chats

    def __len__(self):
        return len(self.chats)

    def __getitem__(self, index):
        chat = self.chats[index]
        start = next(n for n, label in enumerate(chat["labels"]) if label != -100)
        labels = [*chat["labels"][start:], -100]
        return {"input_ids": chat["input_ids"][:start], "labels": labels[: labels.index(-100)]}


if __name__ == "__main__":
    tpuloop.main(Grpo, Path(__file__).with_suffix(".yaml"))
