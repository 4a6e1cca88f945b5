"""Teach a chat model from a JSONL file of {"messages": [{"role":, "content":}, ...]} lines.

python sft.py params.data=chats.jsonl       # LoRA; params.lora=null trains all the weights
PeftModel.from_pretrained(base, "runs/sft/export")
"""

import json
import math
import sys
from pathlib import Path

import jinja2
import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tpuloop
import tpuloop.cli

PARAMS = ["data", "held_out", "lora", "frozen_dtype", "pack", "sample_tokens"]


class Sft(tpuloop.Engine):
    def build_dataset(self, split):
        params, length = self.config.params, max(self.config.data.collate["lengths"])
        if split == "train":
            if unknown := params.keys() - PARAMS:
                raise tpuloop.ConfigError(f"params.{min(unknown)} is not one of {PARAMS}")
            name, _, revision = self.config.init_from.removeprefix("hf://").partition("@")
            try:
                self.base = AutoConfig.from_pretrained(name, revision=revision or None)
                self.tokenizer = AutoTokenizer.from_pretrained(name, revision=revision or None)
            except (OSError, ValueError) as error:
                why = f"init_from should be a whole chat model, with its tokenizer: {error}"
                raise tpuloop.ConfigError(why) from None
            if not self.tokenizer.chat_template:
                raise tpuloop.ConfigError(f"{name} has no chat template: take a chat model")
            self.chats = read(params["data"], self.tokenizer, length)
        cut = len(self.chats) - math.ceil(len(self.chats) * params["held_out"])
        chats = self.chats[:cut] if split == "train" else self.chats[cut:]
        if split == "eval" and not chats:
            return None
        return tpuloop.Pack(chats, length) if params["pack"] else chats

    def build_model(self):
        params = self.config.params
        dtype = params["frozen_dtype"] if params["lora"] else "float32"
        with torch.device("meta"):  # init_from fills it, a tensor at a time
            model = AutoModelForCausalLM.from_config(self.base, dtype=dtype)
        if params["lora"]:
            return peft.get_peft_model(
                model, peft.LoraConfig(task_type="CAUSAL_LM", **params["lora"])
            )
        return model

    def setup(self):
        self.state.ignore("tokenizer", "chats")  # each launch reads them again

    def summarize(self, values):
        prompt, answer = self.sample(self.chats[-1], self.config.params["sample_tokens"])
        if self.rank == 0:
            print(f"Prompt: {prompt[-200:]!r}\nSample: {answer!r}")
        return super().summarize(values)

    def sample(self, chat, count):
        """Greedy, in a row of one length and with its place as a tensor, so it compiles once."""
        prompt = chat["input_ids"][: next(n for n, t in enumerate(chat["labels"]) if t != -100)]
        ids = torch.tensor([prompt + [0] * count], device=self.device)
        places = torch.arange(ids.shape[1]).to(self.device)
        for place in range(len(prompt), ids.shape[1]):
            last = torch.tensor([place - 1]).to(self.device)
            logits = self.state.model(input_ids=ids, logits_to_keep=last).logits
            ids = torch.where(places == last + 1, logits.argmax(-1), ids)
            self.sync()
        answer = self.tokenizer.decode(ids.cpu()[0, len(prompt) :])
        return self.tokenizer.decode(prompt), answer.partition(self.tokenizer.eos_token)[0]

    def save_extras(self, folder):
        self.tokenizer.save_pretrained(folder)


def read(path, tokenizer, length):
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").split("\n")
    except (OSError, TypeError, UnicodeDecodeError) as error:
        raise tpuloop.ConfigError(f"params.data should be a UTF-8 JSONL file: {error}") from None
    chats = []
    for number, line in enumerate(lines, 1):
        try:
            chats += [tokenize(json.loads(line), tokenizer, length)] if line.strip() else []
        except (ValueError, jinja2.TemplateError) as error:
            why = f"not JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else error
            raise tpuloop.ConfigError(f"{path}, line {number}: {why}") from None
    return chats


def tokenize(row, tokenizer, length):
    """Only the assistant's turns are scored."""
    match row:
        case {"messages": [*turns]} if all(map(is_turn, turns)):
            answers = [n for n, turn in enumerate(turns) if turn["role"] == "assistant" and n]
        case _:
            raise ValueError('it should be {"messages": [{"role": "user", "content": "..."}, ...]}')
    if not answers:
        raise ValueError("no turn with the role assistant follows a prompt")

    def text(count, **options):
        return tokenizer.apply_chat_template(turns[:count], tokenize=False, **options)

    whole = text(len(turns))
    spans = [(text(n, add_generation_prompt=True), text(n + 1)) for n in answers]
    if not all(whole.startswith(part) for span in spans for part in span):
        raise ValueError("the chat template rewrites earlier turns: give each answer its own row")
    tokens = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True)
    if len(ids := tokens["input_ids"]) > length:
        raise ValueError(
            f"its {len(ids)} tokens do not fit: add to data.collate.lengths, or cut it"
        )
    scored = [any(len(a) < end <= len(b) for a, b in spans) for _, end in tokens["offset_mapping"]]
    return {
        "input_ids": ids,
        "labels": [t if s else -100 for t, s in zip(ids, scored, strict=True)],
    }


def is_turn(turn):
    roles = "system", "user", "assistant", "tool"
    return isinstance(turn, dict) and turn.get("role") in roles and type(turn.get("content")) is str


if __name__ == "__main__":
    try:
        engine = Sft(Path(__file__).with_suffix(".yaml"), *sys.argv[1:])
        run = engine.config.run_dir
        if engine.fit().progress.finished and engine.rank == 0:
            sys.exit(tpuloop.cli.main(["export", run, f"{run}/export", "--force"]))
    except tpuloop.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status)
