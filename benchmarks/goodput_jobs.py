"""One launch of goodput.py's job: python goodput_jobs.py TRAINER FOLDER INTERVAL STEPS.

It goes on from what FOLDER has, saves every INTERVAL steps, and writes its events to FOLDER/events.
"""

import importlib
import os
import sys
import time
from pathlib import Path

os.environ.update(USE_TORCH_XLA="0", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.modules["torch_xla"] = None  # as on a machine without it

import torch  # noqa: E402
import xxhash  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402
from transformers import LlamaConfig, LlamaForCausalLM  # noqa: E402

BATCH, LENGTH, LR = 2, 64, 3e-4
IMPORTS = {
    "tpuloop": ["tpuloop.engine"],
    "trainer": ["transformers.trainer"],
    "lightning": ["lightning"],
    "hand_written": [],
}


def build_model():
    """25 million parameters, which with AdamW's state are 300 MB."""
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
    config = LlamaConfig(vocab_size=12_000, num_attention_heads=8, attention_dropout=0.1, **sizes)
    return LlamaForCausalLM(config)


def build_data():
    tokens = torch.randint(12_000, (1000, LENGTH), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def digest(*parameters):
    total = xxhash.xxh3_64()
    for parameter in parameters:
        total.update(parameter.detach().numpy())
    return total.hexdigest()


def note(event, model=None):
    """With the digest of one small layer, which takes no time."""
    with Path(folder, "events").open("a") as file:
        print(event, time.monotonic(), model and digest(model.model.norm.weight), file=file)


def tpuloop():
    import tpuloop

    class Job(tpuloop.Engine):
        def after_step(self):
            note(self.state.step, self.state.model)

    config = {
        "run_dir": f"{folder}/run",
        "device": "cpu",
        "model": {"_target_": build_model},
        "data": {"train": {"_target_": build_data}, "batch_size": BATCH},
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": LR},
        "train": {"steps": steps},
        "checkpoint": {"every_steps": interval, "keep_last": 2},
    }
    return Job(config).fit().model


def trainer():
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    class Noting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            note(state.global_step, model)

    arguments = transformers.TrainingArguments(
        f"{folder}/run",
        per_device_train_batch_size=BATCH,
        max_steps=steps,
        learning_rate=LR,
        weight_decay=0.01,
        lr_scheduler_type="constant",
        optim="adamw_torch",
        max_grad_norm=0,
        save_steps=interval,
        save_total_limit=2,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    transformers.set_seed(0)
    job = transformers.Trainer(build_model(), arguments, None, build_data(), callbacks=[Noting()])
    job.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
    return job.model


def lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build_model()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), LR)

    class Noting(lightning.Callback):  # which runs before the checkpoint's callback
        def on_train_batch_end(self, trainer, module, *_):
            note(trainer.global_step, module.model)

    lightning.seed_everything(0)
    saver = ModelCheckpoint(f"{folder}/run", "{step:08}", every_n_train_steps=interval)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    job = lightning.Trainer(
        accelerator="cpu", max_steps=steps, callbacks=[Noting(), saver], **quiet
    )
    module, newest = Module(), max(Path(folder, "run").glob("*.ckpt"), default=None)
    job.fit(module, DataLoader(build_data(), BATCH, shuffle=True), ckpt_path=newest)
    return module.model


def hand_written():
    """PyTorch's recipe for a general checkpoint, with a rename so that a kill cannot spoil it."""
    torch.manual_seed(0)
    model, step, path = build_model(), 0, Path(folder, "run", "last.pt")
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved.pop("step")
        del saved
    while True:
        for batch in DataLoader(build_data(), BATCH, shuffle=True):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            note(step := step + 1, model)
            if step % interval == 0:
                parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save({**parts, "step": step}, path.with_suffix(".tmp"))
                path.with_suffix(".tmp").replace(path)
            if step >= steps:
                return model


if __name__ == "__main__":
    name, folder, interval, steps = *sys.argv[1:3], *map(int, sys.argv[3:])
    for module in ["torch._dynamo", *IMPORTS[name]]:  # every torch optimizer imports the first
        importlib.import_module(module)
    Path(folder, "run").mkdir(exist_ok=True)
    note("imported")
    Path(folder, "weights").write_text(digest(*globals()[name]().parameters()))
