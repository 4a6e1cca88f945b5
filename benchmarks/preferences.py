"""The DPO and GRPO examples against TRL's trainers, with a tiny model."""

import json
import os
import sys
import tempfile
from pathlib import Path

import chats  # first, since it turns TRL's reports of usage off
import datasets
import torch
import transformers
import trl

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))
import dpo  # noqa: E402
import grpo  # noqa: E402

GROUP, NEW = 4, 6
TRL = {
    "learning_rate": chats.RATE,
    "lr_scheduler_type": "constant",
    "optim": "adamw_torch",
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "report_to": [],
}


def ours(kind, tiny, rows, *overrides):
    """An example's engine, with the model and the rows of the comparison."""
    name = kind.__name__.lower()
    source = Path(tiny).with_name(f"{name}.json")
    source.write_text(json.dumps(rows))
    data = {"_target_": "tpuloop.Chats", "source": str(source), "tokenizer": tiny, "length": 32}
    return kind(
        EXAMPLES / f"{name}.yaml",
        f"run_dir={source.with_suffix('')}",
        f"model={{_target_: chats.with_lora, name: {tiny}}}",
        f"data.train={json.dumps(data)}",
        "data.eval=null",
        "data.shuffle=false",
        "data.batch_size=2",
        "data.collate.lengths=[32]",
        f"optimizer={{_target_: torch.optim.AdamW, lr: {chats.RATE}, weight_decay: 0.0}}",
        "scheduler=null",
        "device=cpu",
        "eval.every_steps=null",
        "log.every_steps=1",
        *overrides,
    )


def dpo_gap(tiny):
    turns = [row["messages"] for row in chats.chats(2 * chats.STEPS + 1, 5)]
    rows = [
        {"prompt": own[:1], "chosen": own[1:2], "rejected": other[1:2]}
        for own, other in zip(turns[:-1], turns[1:], strict=True)  # noqa: RUF007
    ]
    options = trl.DPOConfig(
        output_dir=f"{tiny}-dpo",
        max_steps=chats.STEPS,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        **TRL,
    )
    trainer = trl.DPOTrainer(
        chats.with_lora(tiny),
        args=options,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(tiny),
    )
    trainer.train()
    theirs = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    engine = ours(dpo.Dpo, tiny, rows, "train.epochs=1")
    engine.fit()
    return chats.largest_gap(engine.config.run_dir, theirs)


def grpo_gaps(tiny):
    """Our loop makes the rollouts. TRL gets their tokens, and works out the rest itself."""
    seen = {}

    class Grpo(grpo.Grpo):
        def answer(self, batch, temperature):
            seen["prompts"], seen["answers"] = batch, super().answer(batch, temperature)
            return seen["answers"]

        def loss(self, batch):
            seen["loss"] = super().loss(batch)
            return seen["loss"]

        def before_optimizer_step(self, optimizer):
            trained = (p for p in self.state.model.parameters() if p.requires_grad)
            seen["gradients"] = torch.cat([p.grad.flatten() for p in trained])

    settings = transformers.GenerationConfig(
        eos_token_id=list(range(400, 502))
    )  # so rows end early
    settings.save_pretrained(tiny)
    turns = [row["messages"] for row in chats.chats(2, 5)]
    rows = [{"prompt": each[:1], "completion": each[1:2]} for each in turns]
    ours(Grpo, tiny, rows, "train.steps=1", f"params.max_new_tokens={NEW}").fit()
    tokens, mask, pairs = seen["answers"]
    answers = [row[kept == 1].tolist() for row, kept in zip(tokens, mask, strict=True)]
    prompts = seen["prompts"]["input_ids"], seen["prompts"]["attention_mask"]
    prompts = [row[kept == 1].tolist() for row, kept in zip(*prompts, strict=True)]

    options = trl.GRPOConfig(
        output_dir=f"{tiny}-grpo",
        max_steps=1,
        per_device_train_batch_size=2 * GROUP,
        num_generations=GROUP,
        max_completion_length=NEW,
        shuffle_dataset=False,
        max_grad_norm=0,
        **TRL,
    )
    gradients = []

    class KeepGradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.extend(
                p.grad.flatten().clone() for p in model.parameters() if p.requires_grad
            )

    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    trainer = trl.GRPOTrainer(
        chats.with_lora(tiny),
        lambda **_: [grpo.reward(*pair) for pair in pairs],
        options,
        datasets.Dataset.from_list([{"prompt": row["prompt"]} for row in rows]),
        processing_class=transformers.AutoTokenizer.from_pretrained(tiny),
        callbacks=[KeepGradients],
        rollout_func=lambda *_: {
            "prompt_ids": prompts,
            "completion_ids": answers,
            "logprobs": None,
        },
    )
    loss, theirs = trainer.train().training_loss, torch.cat(gradients)
    gap = (seen["gradients"] - theirs).norm() / theirs.norm()
    return abs(seen["loss"]["loss"].item() - loss), gap.item()


def measure():
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_SCRATCH")) as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        tiny = chats.write_tiny_model(Path(folder, "tiny"))
        first, (loss, gradients) = dpo_gap(tiny), grpo_gaps(tiny)
    return [
        ("largest gap to TRL's first 10 DPO losses", "", first, "<=", 1e-5),
        ("gap to TRL's GRPO loss, on the same rollouts", "", loss, "<=", 1e-5),
        ("the same for the gradients, as a share of their norm", "", gradients, "<=", 1e-5),
    ]
