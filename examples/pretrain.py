"""Pretrain a small GPT on the bytes of Python's language reference and of its standard library.

python pretrain.py                                  # pretrain.yaml goes beside this file
python pretrain.py params.matrices._target_=torch.optim.Muon
tpuloop eval pretrain.yaml --step best
"""

import math
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import tpuloop

PROMPTS = {"prose": b"The value of ", "code": b"def "}
HELD_OUT = 50  # one document in so many


def corpus(name, split):
    """A document is a paragraph, or a block of code."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"))
    texts = (
        [each.encode() for each in topics.values()]
        if name == "prose"
        else map(Path.read_bytes, files)
    )
    documents = dict.fromkeys(part.strip(b"\n") for text in texts for part in text.split(b"\n\n"))
    return [
        {"input_ids": list(document)}
        for number, document in enumerate(each for each in documents if len(each) > 1)
        if (number % HELD_OUT == 0) == (split == "eval")
    ]


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, length, width, layers, heads):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, input_ids, position_ids, labels=None):
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        back = places[:, None] - places  # a token sees back as far as its document's start
        mask = (back >= 0) & (back <= position_ids[:, None, :, None])
        x = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            x = block(x, mask)
        logits = self.head(x).float()
        if labels is None:
            return logits
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


class Pretrain(tpuloop.Engine):
    def build_dataset(self, split):
        shares, length = self.config.params["shares"], self.config.params["gpt"]["length"]
        packs = {name: tpuloop.Pack(corpus(name, split), length) for name in shares}
        return tpuloop.Mix(packs, shares) if split == "train" else packs

    def build_model(self):
        return Gpt(**self.config.params["gpt"])

    def build_optimizer(self, model):
        rest = [p for name, p in model.named_parameters() if not is_matrix(name, p)]
        return tpuloop.instantiate(self.config.optimizer, rest)

    def setup(self):
        matrices = [p for name, p in self.state.model.named_parameters() if is_matrix(name, p)]
        second = tpuloop.instantiate(self.config.params["matrices"], matrices)
        self.second = self.state.track("matrices", second)
        self.schedule = self.state.track("matrices_schedule", self.build_scheduler(second))

    def update(self, batches):
        for batch in batches:
            self.backward(self.loss(batch))
        self.optimizer_step(self.second)
        self.optimizer_step(self.state.optimizer)

    def after_step(self):
        self.schedule.step()

    def summarize(self, values):
        loss, sample = super().summarize(values)["loss"], self.sample(PROMPTS[self.eval_name])
        return {"loss": loss, "bits_per_byte": loss / math.log(2), "sample": sample}

    def sample(self, prompt, length=48):
        """In a row of one length, drawn on the host, so that it compiles once."""
        length = min(length, self.config.params["gpt"]["length"])
        ids, positions = torch.tensor([list(prompt.ljust(length))]), torch.arange(length)[None]
        for place in range(len(prompt), length):
            logits = self.state.model(ids.to(self.device), positions.to(self.device))
            self.sync()
            ids[0, place] = torch.multinomial((logits.cpu()[0, place - 1] / 0.6).softmax(-1), 1)
        return bytes(ids[0].tolist()).decode(errors="replace")


def is_matrix(name, parameter):
    return name.startswith("blocks.") and parameter.dim() == 2


if __name__ == "__main__":
    tpuloop.main(Pretrain, Path(__file__).with_suffix(".yaml"))
