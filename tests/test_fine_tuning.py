"""From a file of chats to an adapter: the starter, the example, and PEFT's variants."""

import json
import os
import re
import runpy
import shutil
import signal
import sys
from pathlib import Path

import jobs
import pytest
import torch
from harness import (
    HF,
    ON_TORCHTPU,
    ON_XLA,
    ROOT,
    Child,
    assert_same_run,
    cli,
    isolated,
    losses,
    rows,
)

import tpuloop
import tpuloop.cli

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = "data.workers=0", "optimizer.lr=0.02", "log.every_steps=1", "checkpoint.every_steps=3"


def write_chat_model():
    import hf_jobs

    hf_jobs.write_chat_model()


def with_tiny_model(config):
    isolated(write_chat_model, env=HF)
    Path(config).write_text(Path(config).read_text().replace(HUB_MODEL, "chat"))


def exported_loss(folder, count):
    """Of the answers in the last chats, by Transformers and PEFT alone."""
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained("chat")
    model = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    total = tokens = 0
    for line in Path("chats.jsonl").read_text().splitlines()[-count:]:
        question, answer = (turn["content"] for turn in json.loads(line)["messages"])
        prompt = tokenizer(f"<user>{question}<end><assistant>")["input_ids"]
        scored = tokenizer(f"{answer}<end>")["input_ids"]
        labels = torch.tensor([[-100] * len(prompt) + scored])
        total += model(torch.tensor([prompt + scored]), labels=labels).loss.item() * len(scored)
        tokens += len(scored)
    return total / tokens


def die_at_step_4():
    advance = tpuloop.State.advance

    def advance_or_die(state, cursor):
        if state.step == 4:
            jobs.finish_saving()  # or the kill could come before step 3's commit
            os.kill(os.getpid(), signal.SIGKILL)
        advance(state, cursor)

    tpuloop.State.advance = advance_or_die


def test_the_starter_trains_through_a_kill_to_an_adapter_that_peft_opens(device):
    cli("init", ".", "--chat").ok()
    assert len(Path("config.yaml").read_text().splitlines()) <= 22
    with_tiny_model("config.yaml")
    command = ["train", "config.yaml", f"device={device}", *SMALL]

    def killed():
        die_at_step_4()
        tpuloop.cli.main([*command, "run_dir=other"])

    first = Child(killed, HF).wait()
    assert first.code == -signal.SIGKILL and "warning" not in first.err
    assert "<user>What is the capital of France?<end><assistant>«Set sail for Paris" in first.out
    assert re.search(r"4\d\.\d% of the tokens are scored.* Padding is 4\d\.\d% of", first.out)
    assert "scored" not in cli(*command, "run_dir=other", env=HF).ok().out
    if device != "tpu":  # where each launch compiles for long
        cli(*command, "run_dir=run", env=HF).ok()
        assert_same_run("run", "other")

    cli("export", "other", "adapter", env=HF).ok()
    logged = [row["eval/loss"] for row in rows("other", having="eval/loss")]
    assert logged[-1] < logged[0] - 0.05
    close = pytest.approx(logged[-1], rel=2e-3 if device == "tpu" else 1e-5)
    assert isolated(exported_loss, "adapter", 2, env=HF) == close


@pytest.mark.parametrize("device", [ON_XLA, ON_TORCHTPU], indirect=True)
def test_the_starter_trains_the_adapters_of_experts_as_the_cpu_does(device):
    def write_model():
        import hf_jobs

        hf_jobs.write_chat_model(family="qwen-moe")

    cli("init", ".", "--chat").ok()
    Path("config.yaml").write_text(Path("config.yaml").read_text().replace(HUB_MODEL, "chat"))
    isolated(write_model, env=HF)
    command = "train", "config.yaml", *SMALL, "optimizer={_target_: torch.optim.SGD, lr: 0.1}"
    cli(*command, "data.eval=null", "run_dir=cpu", "device=cpu", env=HF).ok()
    result = cli(*command, "data.eval=null", "run_dir=run", f"device={device}", env=HF).ok()
    assert "traced" not in result.err
    assert losses() == pytest.approx(losses("cpu"), rel=1e-2 if device == "tpu" else 1e-4)


def script(*overrides, before=lambda: None):
    def run():
        before()
        sys.argv[1:] = overrides
        sys.path.insert(0, ".")
        runpy.run_path("sft.py", run_name="__main__")

    return Child(run, HF).wait()


def copy_example(folder):
    shutil.copy(ROOT / "tpuloop/cli/starter/chat/chats.jsonl", ".")
    for name in ("sft.py", "sft.yaml"):
        shutil.copy(ROOT / folder / name, ".")
    with_tiny_model("sft.yaml")


def test_the_example_exports_its_best_step_and_starts_from_a_run_or_an_adapter():
    copy_example("examples")
    settings = *SMALL, "eval.every_steps=1", "params.sample_tokens=3"
    result = script(*settings, "run_dir=run", "eval.mode=max").ok()  # so that the best is not last
    logged = [row["eval/loss"] for row in rows(having="eval/loss")]
    assert result.out.count("Sample: ") == 4 and max(logged) > logged[-1] + 0.01
    assert isolated(exported_loss, "run/export", 2, env=HF) == pytest.approx(max(logged), rel=1e-5)

    for start, expected in {"run": logged[-1], "run/export": max(logged)}.items():
        again = "train.epochs=1", "optimizer.lr=0.0", f"init_from={start}", f"run_dir=from/{start}"
        script(*settings, *again).ok()
        assert rows(f"from/{start}", having="eval/loss")[-1]["eval/loss"] == pytest.approx(expected)
        adapter = json.loads(Path("from", start, "export/adapter_config.json").read_text())
        assert adapter["base_model_name_or_path"] == "chat"
        shutil.rmtree("from")


def test_a_job_that_could_only_go_wrong_is_refused_with_the_cause():
    cli("init", ".", "--chat").ok()
    with_tiny_model("config.yaml")
    Path("pairs.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}')

    def attempts():
        import hf_jobs

        def train(*overrides):
            return hf_jobs.command("train", "config.yaml", "train.epochs=1", *overrides)

        hf_jobs.model("llama", vocab_size=262, num_hidden_layers=1).save_pretrained("other")
        assert train("run_dir=run")[0] == hf_jobs.command("export", "run", "adapter")[0] == 0
        prefix = "{_target_: peft.PrefixTuningConfig, task_type: CAUSAL_LM, num_virtual_tokens: 2}"
        for overrides, why in [
            (["init_from=adapter", "model.model._args_=[other]"], "was trained on chat"),
            (["init_from=run", "model.model._args_=[other]"], "adapters without their base"),
            (["init_from=run", "model.peft_config.lora_alpha=1"], "lora_alpha=32"),
            (["init_from=adapter", "model.peft_config.init_lora_weights=olora"], "bases differ"),
            ([f"model.peft_config={prefix}"], "Set train.recompute: false"),
            (["data.train.source=pairs.jsonl"], "need a loss of their own"),
            (["data.collate=null"], "Set data.collate to a tpuloop.PadCollate"),
            (["data.collate.lengths=[8]"], "PadCollate's lengths end at 8"),
        ]:
            status, said = train(*overrides)
            assert status == 2 and why in said, said
        shutil.copytree("chat", "copy")
        assert train("init_from=adapter", "model.model._args_=[copy]")[0] == 0

    isolated(attempts, env=HF)


def test_the_example_of_release_0_2_still_runs():
    copy_example("tests/fixtures/released-0.2.0")
    settings = "init_from=chat", "params.data=chats.jsonl", "params.held_out=0.1", "run_dir=run"
    cheap = "params.frozen_dtype=float32", "train.precision=fp32", "params.sample_tokens=2"
    script(*SMALL, *settings, *cheap, "params.pack=true", "data.collate.lengths=[128]").ok()
    logged = rows(having="eval/loss")[-1]["eval/loss"]
    assert isolated(exported_loss, "run/export", 2, env=HF) == pytest.approx(logged, rel=1e-5)


def variant(family, adapters, on_meta, merges=True, grown=False):
    """Trains, and checks that both kinds of export give the trained model's logits."""
    import hf_jobs
    import peft
    import transformers as tf

    for folder in ("base", "run", "adapter", "whole"):
        shutil.rmtree(folder, ignore_errors=True)
    hf_jobs.model(family, num_hidden_layers=1, initializer_range=0.3).save_pretrained("base")

    def base():
        model = tf.AutoModelForCausalLM.from_pretrained("base")
        if grown:
            model.resize_token_embeddings(56, mean_resizing=False)
        return model

    def build():
        with torch.device("meta"):
            blank = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.from_pretrained("base"))
        return peft.get_peft_model(blank if on_meta else base(), adapters)

    changes = {"checkpoint__frozen": False, "init_from": "base" if on_meta else None}
    state = hf_jobs.fit(build, hf_jobs.rows(family), train__steps=2, data__eval=None, **changes)
    trained = hf_jobs.logits(state.model)
    status, said = hf_jobs.command("export", "run", "adapter")
    assert status == 0 and "warning" not in said, said
    loaded = peft.PeftModel.from_pretrained(base(), "./adapter")
    torch.testing.assert_close(hf_jobs.logits(loaded), trained)
    if merges:
        assert hf_jobs.command("export", "run", "whole", "--merge")[0] == 0
        whole = tf.AutoModelForCausalLM.from_pretrained("whole")
        torch.testing.assert_close(hf_jobs.logits(whole), trained, atol=1e-4, rtol=0)


def test_pefts_variants_export_what_was_trained_or_are_refused_before_they_train():
    def attempts():
        import peft

        def lora(targets=("q_proj",), **more):
            targets = targets if isinstance(targets, str) else list(targets)
            return peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, **more)

        variant("qwen", lora(), False, grown=True)
        variant("mixtral", lora("all-linear"), False)
        variant("qwen-moe", lora("all-linear"), True)
        prompts = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2, "encoder_hidden_size": 8}
        variant("llama", peft.PromptEncoderConfig(**prompts), False, merges=False)
        for more in [
            {"trainable_token_indices": list(range(2, 48))},
            {"targets": ["embed_tokens"], "ensure_weight_tying": True},
            {"init_lora_weights": "pissa"},
        ]:
            variant("llama", lora(**more), False, merges="init_lora_weights" not in more)
            with pytest.raises(tpuloop.ConfigError, match="Load the base with from_pretrained"):
                variant("llama", lora(**more), True)
            assert not Path("run/checkpoints").exists()

    isolated(attempts, env=HF)
