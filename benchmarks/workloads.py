"""The models and the data that every contender trains."""

import functools
import io

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

BATCH, LR, SAMPLES = 32, 1e-3, 4096


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.qkv(self.norm1(x)).chunk(3, -1)
        weights = (query @ key.transpose(1, 2) / x.shape[-1] ** 0.5).softmax(-1)
        x = x + self.out(weights @ value)
        return x + self.mlp(self.norm2(x))


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def transformer(width=16, length=8):
    blocks = [Block(width) for _ in range(12)]
    return nn.Sequential(
        nn.Embedding(100, width), *blocks, nn.Flatten(), nn.Linear(length * width, 10)
    )


def wide():
    """So much arithmetic that tracing does not matter."""
    return nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.Linear(2048, 10))


def dropout():
    hidden = [[nn.Linear(size, 128), nn.ReLU(), nn.Dropout(0.1)] for size in (64, 128)]
    return nn.Sequential(*hidden[0], *hidden[1], nn.Linear(128, 10))


def layers(count, trained):
    model = nn.Sequential(nn.Linear(64, 10), *(nn.Linear(10, 10) for _ in range(count - 1)))
    model[:-trained].requires_grad_(False)
    return model


few, many, frozen = (
    functools.partial(layers, *sizes) for sizes in ((20, 20), (200, 200), (200, 20))
)
jpeg = own = dropout


def llama(layers=4):
    import peft
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=layers, **sizes)
    lora = peft.LoraConfig(task_type="CAUSAL_LM")
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)


deep_llama = functools.partial(llama, layers=32)


class Own(TensorDataset):
    """A class of the user's own is read a sample at a time. A TensorDataset is not."""


class Jpegs(torch.utils.data.Dataset):
    """Each sample decodes a picture of 256 by 256, and shrinks it."""

    def __init__(self):
        from PIL import Image

        self.open, file = Image.open, io.BytesIO()
        Image.fromarray(torch.randint(256, (256, 256, 3)).byte().numpy()).save(file, "JPEG")
        self.picture = file.getvalue()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        small = self.open(io.BytesIO(self.picture)).convert("L").resize((8, 8))
        return torch.from_numpy(np.array(small, dtype=np.float32)).flatten() / 255, index % 10


def build(name):
    """The model, the dataset and the batch size."""
    torch.manual_seed(0)
    inputs = torch.randint(100, (SAMPLES, 8)) if name == "transformer" else torch.randn(SAMPLES, 64)
    data = TensorDataset(inputs, torch.randint(10, (SAMPLES,)))
    if name == "own":
        data = Own(*data.tensors)
    if name == "jpeg":
        data = Jpegs()
    if "llama" in name:
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (SAMPLES, 16))]
    batch = {"transformer": 4, "llama": 4, "deep_llama": 4, "wide": 512}.get(name, BATCH)
    return globals()[name](), data, batch


def part(engine, kind):
    """One of a running engine's parts, to time it alone."""
    return next(value for value in vars(engine._tpuloop).values() if isinstance(value, kind))
