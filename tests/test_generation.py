"""tpuloop.generate, the `prepare` hook, and the examples that are made of them."""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import jobs
import pytest
import torch
from harness import HF, ROOT, Child, assert_same_run, cli, config, isolated, losses, rows

import tpuloop
import tpuloop.cli

MASK = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1]])
IDS = torch.randint(2, 48, (3, 6), generator=torch.Generator().manual_seed(0))
ENDS = [7, 9]


def tiny(family, **settings):
    import hf_jobs

    torch.manual_seed(0)
    return hf_jobs.model(family, initializer_range=0.5, **settings)


def opened(name):
    """The device, and a function that counts its compiles."""
    if name == "xla":
        from tpuloop.backends.xla import private

        return torch.device(name), private.compiles
    if name == "tpu":
        from tpuloop.backends.torchtpu.device import compiles

        torch.set_float32_matmul_precision("highest")
        return torch.device(name), compiles
    return torch.device(name), int


def test_greedy_tokens_are_those_of_transformers_and_a_second_call_compiles_nothing(device):
    def compare():
        import hf_jobs

        from tpuloop.backends.base import move

        (where, compiles), ended = opened(device), 0
        models = [tiny("gemma"), hf_jobs.lora(tiny("qwen"), init_lora_weights=False)]
        models += [tiny(name) for name in ("llama", "gpt2", "mixtral") if device == "cpu"]
        for model in models:
            options = {"max_new_tokens": 12, "eos_token_id": ENDS}
            theirs = model.eval().generate(input_ids=IDS, attention_mask=MASK, **options)[:, 6:]
            stops = torch.isin(theirs, torch.tensor(ENDS))
            real = stops.cumsum(1) - stops.long() == 0
            ended += (~real).any()
            move(model.train(), where)
            model.get_input_embeddings().eval()
            on_right = [torch.stack([r.roll(-2 * n) for n, r in enumerate(t)]) for t in (IDS, MASK)]
            counts = [compiles()]
            for prompts in ((IDS, MASK), on_right):
                tokens, mask = tpuloop.generate(model, *prompts, **options)
                assert tokens.device.type == mask.device.type == device and mask.shape == (3, 12)
                tokens, mask = tokens.cpu(), mask.cpu()
                assert mask.sum(1).tolist() == real.sum(1).tolist()
                assert tokens[mask == 1].tolist() == theirs[real].tolist()
                counts.append(compiles())
            assert counts[2] == counts[1] and (device != "xla" or counts[1] - counts[0] <= 4)
            assert model.training and not model.get_input_embeddings().training
        assert ended or device != "cpu"

    isolated(compare, env=HF)


def test_samples_follow_the_seed_and_the_models_distribution(device):
    def draw():
        from tpuloop.backends.base import move

        model, count, (where, _) = tiny("llama", num_hidden_layers=1), 2000, opened(device)
        chances = (model(IDS[:1]).logits[0, -1].detach() / 2).softmax(-1)
        ranked = chances.sort(descending=True)
        chances[ranked.indices[ranked.values.cumsum(0) - ranked.values >= 0.8]] = 0
        move(model, where)

        def sample(seed):
            torch.manual_seed(seed)
            if device == "xla":
                sys.modules["torch_xla"].manual_seed(seed)
            prompts = IDS[:1].repeat(count, 1), MASK[:1].repeat(count, 1)
            return tpuloop.generate(model, *prompts, 4, 2.0, top_p=0.8, eos_token_id=[])[0].cpu()

        tokens = sample(1)
        shares = tokens[:, 0].bincount(minlength=50) / count
        assert ((shares > 0) == (chances > 0)).all()
        assert (shares - chances / chances.sum()).abs().max() < 0.03
        assert (tokens[:, 2] == tokens[:, 3]).float().mean() < 0.2  # each token has its own noise
        assert torch.equal(tokens, sample(1)) and not torch.equal(tokens, sample(2))

    isolated(draw, env=HF)


def test_it_stops_once_all_rows_have_ended_and_names_a_model_that_it_cannot_serve():
    def attempts():
        import hf_jobs
        import peft
        import transformers as tf

        model, calls = tiny("llama"), []
        model.register_forward_pre_hook(lambda *_: calls.append(1))
        _, mask = tpuloop.generate(model, IDS, MASK, 50, eos_token_id=list(range(50)))
        assert len(calls) == 1 and mask.sum(1).tolist() == [1, 1, 1]
        _, mask = tpuloop.generate(
            tiny("gpt2", n_positions=8), IDS[1:], MASK[1:] * (MASK[1:, 2:3]), 4, eos_token_id=[]
        )
        assert mask.sum(1).tolist() == [4, 0]  # padding takes no position, and no prompt no answer

        prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        hybrid = tf.Lfm2Config(**hf_jobs.DECODER, layer_types=["conv", "full_attention"])
        windowed = tf.GPTNeoConfig(
            vocab_size=50, hidden_size=16, num_layers=1, attention_types=[[["local"], 1]]
        )
        for other, why in [
            (hf_jobs.model("t5"), "T5ForConditionalGeneration, since it is not one of"),
            (tf.Lfm2ForCausalLM(hybrid), "Lfm2ForCausalLM, since it has layers"),
            (peft.get_peft_model(tiny("llama"), prompts), "learned prompt"),
            (hf_jobs.lora(tiny("llama"), alora_invocation_tokens=[3]), "act only after tokens"),
            (tf.GPTNeoForCausalLM(windowed), "GPTNeoForCausalLM, since .* fixed size"),
            (torch.nn.Linear(1, 1), "cannot serve Linear"),
            (tiny("gpt2", n_positions=8), "do not fit the 8 positions"),
        ]:
            with pytest.raises(tpuloop.ConfigError, match=why):
                tpuloop.generate(other, IDS, MASK, 4)

    isolated(attempts, env=HF)


@pytest.mark.xla
def test_the_models_own_generate_gets_a_warning_that_points_here():
    def run():
        from tpuloop.hf.training import adapt_to_tpu

        device, _ = opened("xla")
        model = tiny("llama", num_hidden_layers=1).to(device)
        adapt_to_tpu(model, "xla")
        with contextlib.redirect_stderr(io.StringIO()) as said:
            model.generate(IDS[:1].to(device), max_new_tokens=3)
        return said.getvalue()

    assert "tpuloop.generate keeps them fixed" in isolated(run, env=HF)


def test_pad_collate_pads_on_the_left_and_pads_pairs_to_one_length():
    left = tpuloop.PadCollate([3, 8], side="left")([{"input_ids": [5], "labels": [5]}] * 2)
    assert {name: each[0].tolist() for name, each in left.items()} == {
        "input_ids": [0, 0, 5],
        "labels": [-100, -100, 5],
        "attention_mask": [0, 0, 1],
    }
    pair = {"chosen": {"input_ids": [5]}, "rejected": {"input_ids": [6, 7, 8]}, "about": {"n": 1}}
    batch = tpuloop.PadCollate([2, 4])([pair])
    assert batch["chosen"]["input_ids"].tolist() == [[5, 0, 0, 0]] and pair["chosen"][
        "input_ids"
    ] == [5]
    assert batch["rejected"]["input_ids"].tolist() == [[6, 7, 8, 0]] and batch["about"]["n"] == 1


class Doubling(tpuloop.Engine):
    """Its batches get a noisy copy of each row."""

    def setup(self):
        self.noises = []

    def prepare(self, batch):
        assert not torch.is_grad_enabled()
        noise = torch.randn(batch[0].shape)
        self.noises.append(noise.sum().item())
        self.log(rows=len(batch[1].tolist()), noise=noise.sum())
        return torch.cat([batch[0].cpu(), batch[0].cpu() + noise]), torch.cat([batch[1]] * 2)

    def loss(self, batch):
        inputs, labels = batch
        assert len(inputs) == 8 and inputs.device == labels.device
        if inputs.is_xla:
            from tpuloop.backends.xla import private

            print("traced", private.is_sharded(inputs), private.is_sharded(labels))
        return super().loss(batch)


def doubling(*overrides):
    settings = config(engine=None, model={"_target_": jobs.Net, "dropout": 0.0}, data__eval=None)
    return Doubling(settings, "train.accumulate=2", "train.steps=16", *overrides)


def stop_at_5_and_go_on(*overrides):
    next(state for state in doubling(*overrides).steps() if state.step == 5)
    engine = doubling(*overrides)
    engine.fit()
    return engine.noises


@pytest.mark.core
def test_prepare_has_its_own_seeds_logs_and_resumes_exactly():
    engine = doubling()
    engine.fit()
    assert len(set(engine.noises)) == 32 and rows()[0]["train/rows"] == 4
    assert rows()[1]["train/noise"] == pytest.approx(sum(engine.noises[2:4]) / 2)
    assert stop_at_5_and_go_on("run_dir=other") == engine.noises
    assert_same_run("run", "other")


@pytest.mark.xla
def test_the_step_after_prepare_replays_with_accumulation_under_spmd():
    doubling().fit()
    train = lambda: doubling("device=xla", "train.compile=true", "run_dir=xla").fit() and None  # noqa: E731
    result = Child(train, {"CPU_NUM_DEVICES": 4}).wait().ok()
    assert "warning" not in result.err and 0 < result.out.count("traced") <= 12
    assert result.out.count("traced True True") == result.out.count("traced")
    assert losses("xla") == pytest.approx(losses(), rel=1e-3)


# The examples


def example(name):
    """Copies it, with a tiny model and a few rows, and returns the command that trains it."""

    def write_model():
        import hf_jobs

        hf_jobs.write_chat_model()

    isolated(write_model, env=HF)
    shutil.copy(ROOT / "examples" / f"{name}.py", ".")
    text = (ROOT / "examples" / f"{name}.yaml").read_text()
    Path("job.yaml").write_text(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "chat"))
    for file, answers in {
        "pairs.jsonl": lambda n: {"chosen": "a" * (1 + n % 3), "rejected": f"b{n}"},
        "problems.jsonl": lambda n: {"completion": "abcdefghijklmnopqrstuvwxyz"},
    }.items():
        lines = (json.dumps({"prompt": "?" * (1 + n % 4), **answers(n)}) for n in range(20))
        Path(file).write_text("\n".join(lines))
    settings = "train.steps=8", "train.epochs=null", "eval.every_steps=null", "log.every_steps=1"
    small = "data.collate.lengths=[32]", "data.batch_size=4", "data.workers=0", "optimizer.lr=0.02"
    lora = "model.peft_config.r=2", "model.peft_config.target_modules=[v_proj]"
    return ["train", "job.yaml", *settings, *small, *lora, "checkpoint.every_steps=3"]


def watched(command, kill_at=None):
    """Prints the count of compiles after each step, and may die after one."""

    def advance(state, cursor, advance=tpuloop.State.advance):
        advance(state, cursor)
        if private := sys.modules.get("tpuloop.backends.xla.private"):
            print("compiles", private.compiles())
        if state.step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    tpuloop.State.advance = advance
    sys.exit(tpuloop.cli.main(command))


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_an_example_ends_bit_identical_through_a_kill_and_soon_compiles_nothing(name, device):
    command = [*example(name), f"device={device}"]
    straight = Child(lambda: watched([*command, "run_dir=run"]), HF).wait().ok()
    assert "warning" not in straight.err
    compiles = re.findall(r"compiles (\d+)", straight.out)
    assert len(set(compiles[2:])) == (device == "xla")
    if name == "dpo":
        assert losses()[1] == pytest.approx(0.693147, abs=1e-4) and losses()[8] < 0.6
    assert all(row["train/grad_norm"] > 0 for row in rows(having="train/loss"))
    if device != "tpu":
        assert Child(lambda: watched([*command, "run_dir=other"], 5), HF).wait().code == -9
        cli(*command, "run_dir=other", env=HF).ok()
        assert_same_run("run", "other")


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_an_example_trains_on_two_ranks_that_hold_shards(name):
    command = example(name)
    # Rows end early, and at other tokens on each rank.
    settings = json.loads(Path("chat/generation_config.json").read_text())
    Path("chat/generation_config.json").write_text(
        json.dumps({**settings, "eos_token_id": list(range(100, 262))})
    )
    cli(*command, "run_dir=run", env=HF).ok()
    result = cli(*command, "run_dir=ranks", "parallel={processes: 2, shard: true}", env=HF).ok()
    assert "warning" not in result.err and len(losses("ranks")) == 8
    if name == "dpo":
        assert losses("ranks") == pytest.approx(losses(), abs=1e-4)
