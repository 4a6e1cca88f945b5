"""A training loop for TPUs, in plain torch and torch_xla, that resumes bit for bit after a kill.

python reference_loop.py [RUN_DIR]

One process drives all the chips of a host (SPMD), so use no launcher. On a pod, run the same line
on every host, with RUN_DIR on a shared file system. Tested on XLA's CPU device, not yet on a TPU.
"""

import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_backend  # registers the xla:// way to find the other hosts
import torch_xla.runtime as xr
from sklearn.datasets import load_digits
from torch import Tensor, nn, optim
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset
from torch_xla.distributed.parallel_loader import MpDeviceLoader

SEED = 0
STEPS = 200
BATCH_SIZE = 128  # over all chips together
LOG_EVERY = 25
SAVE_EVERY = 50


def seed_for(*key: object) -> int:
    """Every random draw is seeded by its place in the run, so there is no generator to save."""
    return random.Random(repr((SEED, *key))).getrandbits(32)


class NoisyDigits(Dataset):
    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels

    def __getitem__(self, key: tuple[int, int]) -> dict[str, Tensor]:
        epoch, index = key
        # This runs ahead of the step in another thread, so it must not use the global generator.
        generator = torch.Generator().manual_seed(seed_for("noise", epoch, index))
        noise = 0.1 * torch.randn(64, generator=generator)
        return {"image": self.images[index] + noise, "label": self.labels[index]}


def batch_keys(size: int, start: int) -> Iterator[list[tuple[int, int]]]:
    """This host's samples for each step from `start` on. Earlier ones are never read."""
    for step in range(start, STEPS):
        epoch, batch = divmod(step, size // BATCH_SIZE)  # no short batch: a new shape recompiles
        if batch == 0 or step == start:
            generator = torch.Generator().manual_seed(seed_for("order", epoch))
            order = torch.randperm(size, generator=generator)
        rows = order[batch * BATCH_SIZE : (batch + 1) * BATCH_SIZE].tolist()
        yield [(epoch, index) for index in rows[xr.process_index() :: xr.process_count()]]


def make_loader(images: Tensor, labels: Tensor, start: int, mesh: xs.Mesh) -> MpDeviceLoader:
    if BATCH_SIZE % mesh.size():
        raise ValueError(f"BATCH_SIZE must be a multiple of the number of chips, {mesh.size()}")
    # Split the rows over the chips, and XLA adds the gradients' all-reduce. A spec silently skips
    # a tensor of another rank, so each has its own. `minibatch`: a host brings only its own rows.
    sharding = {
        "image": xs.ShardingSpec(mesh, ("data", None), minibatch=True),
        "label": xs.ShardingSpec(mesh, ("data",), minibatch=True),
    }
    dataset, keys = NoisyDigits(images, labels), batch_keys(len(labels), start)
    # Without a generator of its own, DataLoader too draws from the global one.
    loader = DataLoader(dataset, batch_sampler=keys, generator=torch.Generator())
    return MpDeviceLoader(loader, torch_xla.device(), input_sharding=sharding)


def make_model() -> nn.Module:
    torch.manual_seed(seed_for("weights"))  # every host must start from the same weights
    blocks = [nn.Sequential(nn.Linear(n, 128), nn.GELU(), nn.Dropout(0.1)) for n in (64, 128, 128)]
    blocks[2][0].weight = blocks[1][0].weight  # tied, as a language model's embeddings often are
    return nn.Sequential(*blocks, nn.Linear(128, 10))


def move_to_xla(model: nn.Module) -> None:
    """`to` makes a new Parameter for each use of a tied one, so tie them again afterwards."""
    before = dict(model.named_parameters(remove_duplicate=False))
    model.to(torch_xla.device())
    moved: dict[Tensor, Tensor] = {}
    for name, old in before.items():
        owner, _, attribute = name.rpartition(".")
        new = moved.setdefault(old, model.get_parameter(name))
        setattr(model.get_submodule(owner), attribute, new)


def save(path: Path, state: dict[str, Any]) -> None:
    """Every host calls this: a read from XLA may start a program that needs all the chips."""
    state = tree_map_only(Tensor, Tensor.cpu, state)  # so that the file opens without XLA
    if xr.process_index() == 0:  # only the writing is left to one host
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        with partial.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())  # the bytes must reach the disk before the name does
        partial.replace(path)  # atomic: a kill leaves the old checkpoint or the new one
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)  # and the new name survives a power cut
        os.close(folder)
    if dist.is_initialized():
        dist.barrier()  # no host goes on, or exits, before the checkpoint is safe


def load(path: Path) -> dict[str, Any]:
    """The last checkpoint, on the CPU, or only step 0 if there is none."""
    saved = torch.load(path, map_location="cpu") if path.exists() else {"step": 0}
    if dist.is_initialized():  # hosts that began at different steps would mix different weights
        steps = [None] * dist.get_world_size()
        dist.all_gather_object(steps, saved["step"])
        if len(set(steps)) > 1:
            raise RuntimeError(f"the hosts found steps {steps} in {path}: use a shared folder")
    return saved


def train_step(model: nn.Module, optimizer: optim.Optimizer, batch: dict[str, Tensor]) -> Tensor:
    """Records one step and runs none of it. Keep `.item()` and `if tensor:` out of here."""
    loss = F.cross_entropy(model(batch["image"]), batch["label"], label_smoothing=0.1)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()  # before the sync, which stores every tensor that is still alive
    return loss.detach()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    model.eval()
    scores = model(images.to(torch_xla.device())).cpu()  # few rows, so every chip takes them all
    model.train()
    return (scores.argmax(1) == labels).float().mean().item()


def log(message: str) -> None:
    if xr.process_index() == 0:  # the caller built the message, so every host joined its reads
        print(message, flush=True)


def main(run_dir: Path) -> None:
    xr.use_spmd()  # before the first XLA tensor
    if xr.process_count() > 1:
        dist.init_process_group("gloo", init_method="xla://")
    chips = xr.global_runtime_device_count()
    mesh = xs.Mesh(list(range(chips)), (chips,), ("data",))
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels).float() / 16, torch.tensor(digits)
    held_out = torch.arange(len(labels)) % 5 == 4

    path = run_dir / "checkpoint.pt"
    saved = load(path)
    step = saved["step"]
    model = make_model()
    if step:
        model.load_state_dict(saved["model"])
    move_to_xla(model)  # before the optimizer, which would otherwise hold the old Parameters
    optimizer = optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 20, 1 - n / STEPS))
    if step:  # after the scheduler is built, because building it resets the rate
        # This moves Adam's averages to the chips and leaves its count on the CPU, as in a new run.
        optimizer.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
    del saved  # a whole copy of the state, in host memory
    # Say that each chip holds a whole copy, so a resumed step compiles as it would have before.
    averages = [t for state in optimizer.state.values() for t in state.values() if t.is_xla]
    for tensor in [*model.parameters(), *model.buffers(), *averages]:
        xs.mark_sharding(tensor, mesh, (None,) * tensor.dim())
    log(f"Starting at step {step} on {chips} x {xr.device_type()}")

    for batch in make_loader(images[~held_out], labels[~held_out], step, mesh):
        torch.manual_seed(seed_for("step", step))
        torch_xla.manual_seed(seed_for("step", step))  # XLA's seed is separate; each sync moves it
        loss = train_step(model, optimizer, batch)
        scheduler.step()
        torch_xla.sync()  # the whole step starts here, as one graph, and Python does not wait
        step += 1
        if step % LOG_EVERY == 0:  # a read does wait, so read seldom, and only after the sync
            log(f"step {step}: loss {loss.item():.4f}")
        if step % SAVE_EVERY == 0 or step == STEPS:
            parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            save(path, {"step": step} | {name: part.state_dict() for name, part in parts.items()})
    if step < STEPS:  # when the dataset raises, MpDeviceLoader just ends the loop
        raise RuntimeError(f"the data ended at step {step} of {STEPS}: see the error above")

    log(f"Held-out accuracy: {accuracy(model, images[held_out], labels[held_out]):.2%}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/reference-loop"))
