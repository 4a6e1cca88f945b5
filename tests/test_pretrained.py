"""Weights from Transformers and PEFT go in through init_from, and come out through export."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from harness import assert_same
from test_transformers import output_of

import tpuloop
from tpuloop.cli import main

STILL = {"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.0}, "train__steps": 1}


def on_meta(build):
    def built():
        with torch.device("meta"):
            return build()

    return built


def export(jobs, *arguments):
    code, said = jobs.command("export", "run", *arguments)
    assert code == 0, said
    return said


def pretrained(jobs, family="llama", dtype=torch.float32):
    """Saves a base, and returns what loads it."""
    torch.manual_seed(5)
    jobs.model(family).to(dtype).save_pretrained("base")
    return lambda: jobs.FAMILIES[family][0].from_pretrained("base", dtype=torch.float32)


@pytest.mark.parametrize("family", ["vit", "swin", "neox", "llava", "mixtral", "qwen-moe", "t5"])
def test_what_save_pretrained_writes_goes_in_and_comes_out_again(family):
    def check(jobs):
        base, data = pretrained(jobs, family)(), jobs.rows(family, padded=False)
        build = lambda: jobs.model(family)  # noqa: E731
        for run, builder in {"whole": build, "run": on_meta(build)}.items():
            state = jobs.fit(builder, data, run_dir=run, init_from="base", **STILL)
            assert_same(state.model.state_dict(), base.state_dict())
            assert_same(dict(state.model.named_buffers()), dict(base.named_buffers()))
        assert "Not a whole model" not in export(jobs, "out")
        assert_same(type(base).from_pretrained("out").state_dict(), base.state_dict())

    assert "Unexpected" not in output_of(check)


def test_an_export_has_the_config_and_the_dtype_and_the_users_files_win():
    def check(jobs):
        class Job(tpuloop.Engine):
            def save_extras(self, folder):
                (folder / "generation_config.json").write_text('{"max_new_tokens": 7}')

        state = Job(jobs.settings(lambda: jobs.model("llama"), jobs.rows("llama"))).fit()
        export(jobs, "out", "--dtype", "bf16")
        model = jobs.tf.AutoModelForCausalLM.from_pretrained("out")
        assert_same(model.state_dict(), state.model.bfloat16().state_dict())
        assert model.generation_config.max_new_tokens == 7

    output_of(check)


@pytest.mark.parametrize(
    ("family", "settings", "frozen"),
    [
        ("llama", {}, False),
        ("llama", {"use_dora": True, "use_rslora": True}, True),
        ("llama", {"target_modules": ["embed_tokens", "v_proj"]}, False),
        ("llama", {"modules_to_save": ["lm_head"]}, False),
        ("bert", {}, False),
    ],
)
def test_adapters_export_for_peft_and_merged(family, settings, frozen):
    def check(jobs):
        base = pretrained(jobs, family, torch.bfloat16)
        build = lambda: jobs.lora(base(), lora_alpha=64, **settings)  # noqa: E731
        model = jobs.fit(build, jobs.rows(family), checkpoint__frozen=frozen).model
        expected, kind = jobs.logits(model), jobs.FAMILIES[family][0]
        assert (expected - jobs.logits(base())).abs().max() > 1e-3

        export(jobs, "adapter")
        assert_same(jobs.logits(jobs.peft.PeftModel.from_pretrained(base(), "adapter")), expected)
        model.save_pretrained("pefts")
        opened = [kind.from_pretrained(name, dtype="float32") for name in ("adapter", "pefts")]
        assert_same(*map(jobs.logits, opened))
        released = safetensors.torch.load_file("adapter/model.safetensors")
        assert any(".default" in name for name in released)
        assert released.keys() <= model.state_dict().keys()

        export(jobs, "whole", "--merge")
        shutil.rmtree("base")
        assert_same(jobs.logits(kind.from_pretrained("whole")), expected, rtol=0, atol=1e-5)
        code, said = jobs.command("export", "run", "whole", "--force")
        assert code == 2 and "another kind of export" in said

    output_of(check)


def test_a_merge_refuses_a_base_that_has_changed():
    def check(jobs):
        base = pretrained(jobs)
        jobs.fit(lambda: jobs.lora(base()), jobs.rows("llama"), checkpoint__frozen=False)
        jobs.model("llama").save_pretrained("base")
        code, said = jobs.command("export", "run", "out", "--merge")
        assert code == 2 and "base does not have the" in said and not Path("out").exists()

    output_of(check)


@pytest.mark.parametrize("case", ["adapters", "frozen layers", "a wrapper"])
def test_an_export_never_opens_as_a_random_model(case):
    def check(jobs):
        base = pretrained(jobs)

        class Wrapper(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.inner, self.config = (inner := base()), inner.config

            def forward(self, input_ids, labels, **_):
                return self.inner(input_ids, labels=labels)

        def partly_frozen():
            model = base()
            model.model.layers[0].requires_grad_(False)
            return model

        class Job(tpuloop.Engine):
            def save_extras(self, folder):
                self.state.model.config.save_pretrained(folder)

        builds = {"adapters": lambda: jobs.lora(base()), "frozen layers": partly_frozen}
        changes = {"checkpoint__frozen": False, "init_from": "base"} if case in builds else {}
        state = Job(jobs.settings(builds.get(case, Wrapper), jobs.rows("llama"), **changes)).fit()
        assert "Not a whole model" in export(jobs, "out")
        assert jobs.tf.AutoConfig.from_pretrained("out").hidden_size == 16
        with pytest.raises((OSError, ValueError), match="not-a-whole-model"):
            jobs.tf.AutoModelForCausalLM.from_pretrained("out")
        if case in builds:
            export(jobs, "whole", "--merge")
            whole = jobs.tf.AutoModelForCausalLM.from_pretrained("whole")
            assert_same(jobs.logits(whole), jobs.logits(state.model), rtol=0, atol=1e-5)

    output_of(check)


def test_an_export_says_what_was_trained_outside_the_adapter():
    def check(jobs):
        def build():
            model = jobs.lora(jobs.model("llama"))
            model.get_base_model().model.norm.requires_grad_(True)
            return model

        jobs.fit(build, jobs.rows("llama"))
        assert "also trained base_model.model.model.norm.weight" in export(jobs, "out")

    output_of(check)


def test_init_from_takes_a_base_for_adapters_and_an_adapter():
    def check(jobs):
        base, data = pretrained(jobs), jobs.rows("llama")
        fresh = lambda **settings: jobs.lora(jobs.model("llama"), **settings)  # noqa: E731
        for run, build in {"whole": fresh, "meta": on_meta(fresh)}.items():
            state = jobs.fit(build, data, run_dir=run, init_from="base", **STILL)
            assert_same(jobs.logits(state.model), jobs.logits(base()))

        trained = jobs.fit(on_meta(fresh), data, init_from="base", checkpoint__frozen=False).model
        assert not torch.equal(jobs.logits(trained), jobs.logits(base()))
        export(jobs, "exported")
        jobs.peft.PeftModel.from_pretrained(base(), "exported").save_pretrained("saved")
        for source, build in {
            "saved": lambda: jobs.lora(base()),
            "exported": on_meta(fresh),
        }.items():
            state = jobs.fit(build, data, run_dir=f"from-{source}", init_from=source, **STILL)
            assert_same(jobs.logits(state.model), jobs.logits(trained))

        for build, source, why in [
            (base, "saved", "is a PEFT adapter, and the model has none"),
            (lambda: fresh(lora_alpha=3), "saved", "lora_alpha=8, and the model has 3"),
            (lambda: fresh(use_dora=True), "base", "start from the base's weights"),
        ]:
            with pytest.raises(tpuloop.ConfigError, match=why):
                jobs.fit(build, data, run_dir="refused", init_from=source)

    output_of(check)


def test_a_hub_name_is_found_in_the_clients_cache_and_a_plain_path_is_not():
    def check(jobs):
        import huggingface_hub.constants

        base, data = pretrained(jobs)(), jobs.rows("llama")
        repository = Path("cache/models--org--tiny").absolute()
        base.save_pretrained(repository / "snapshots" / ("a" * 40), max_shard_size="8KB")
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)
        huggingface_hub.constants.HF_HUB_CACHE = str(repository.parent)

        build = lambda: jobs.lora(jobs.model("llama"))  # noqa: E731
        state = jobs.fit(build, data, init_from="hf://org/tiny", **STILL)
        assert_same(jobs.logits(state.model), jobs.logits(base))
        export(jobs, "out")
        recorded = json.loads(Path("out/adapter_config.json").read_text())
        assert recorded["base_model_name_or_path"] == "org/tiny"

        (repository / "refs/main").rename(repository / "refs/v2")  # only a revision finds it now
        jobs.fit(build, data, run_dir="v2", init_from="hf://org/tiny@v2", **STILL)
        assert main(["export", "v2", "adapter"]) == 0
        Path("adapter/model.safetensors").unlink()  # which has the base too
        state = jobs.fit(on_meta(build), data, run_dir="again", init_from="adapter", **STILL)
        assert_same(jobs.logits(state.model), jobs.logits(base))
        assert state.model.active_peft_config.revision == "v2"
        for source, why in {"org/tiny": "not a weight file", "hf://org/no": "no weights"}.items():
            with pytest.raises(tpuloop.ConfigError, match=why):
                jobs.fit(build, data, run_dir="refused", init_from=source)

    output_of(check)


def test_meta_is_refused_around_from_pretrained():
    def check(jobs):
        node = {"_target_": pretrained(jobs), "_meta_": True}
        with pytest.raises(tpuloop.ConfigError, match="name its weights in init_from"):
            tpuloop.instantiate(node)

    output_of(check)


def test_a_transformers_model_on_meta_is_drawn_as_its_constructor_draws():
    def check(jobs):
        build = lambda: jobs.model("gpt2", n_embd=128)  # noqa: E731
        drawn = jobs.fit(on_meta(build), jobs.rows("gpt2"), **STILL).model
        assert drawn.lm_head.weight is drawn.transformer.wte.weight
        for name, expected in build().named_parameters():
            ours = drawn.get_parameter(name)
            assert ours.std().item() == pytest.approx(expected.std().item(), rel=0.05), name
            assert ours.mean().item() == pytest.approx(expected.mean().item(), abs=0.002), name

    output_of(check)


def test_an_adapter_whose_base_lacks_frozen_weights_gets_a_warning():
    def check(jobs):
        whole = pretrained(jobs, "bert")
        jobs.fit(lambda: jobs.lora(whole()), jobs.rows("bert"), run_dir="sound")
        assert "warning" not in jobs.command("export", "sound", "fine")[1]
        jobs.tf.BertForMaskedLM(whole().config).save_pretrained("base")
        jobs.fit(lambda: jobs.lora(whole()), jobs.rows("bert"))
        assert "base lacks bert.pooler.dense.weight, bert.pooler.dense.bias, and" in export(
            jobs, "out"
        )

    output_of(check)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_export_has_what_came_with_init_from_also_after_a_resume(frozen):
    def check(jobs):
        pretrained(jobs)().save_pretrained("only-its-config")
        jobs.tf.GenerationConfig(eos_token_id=[2, 7]).save_pretrained("base")

        def build():
            config = jobs.tf.AutoConfig.from_pretrained("only-its-config")
            return jobs.lora(
                jobs.tf.AutoModelForCausalLM.from_config(config), modules_to_save=["lm_head"]
            )

        changes = {"init_from": "base", "checkpoint__frozen": frozen, **STILL}
        for steps in (1, 2):
            state = jobs.fit(
                on_meta(build), jobs.rows("llama"), **changes | {"train__steps": steps}
            )
        assert_same(
            jobs.logits(state.model),
            jobs.logits(jobs.tf.AutoModelForCausalLM.from_pretrained("base")),
        )
        assert "warning" not in export(jobs, "out")
        assert jobs.peft.PeftConfig.from_pretrained("out").base_model_name_or_path == "base"
        export(jobs, "whole", "--merge")
        assert jobs.tf.GenerationConfig.from_pretrained("whole").eos_token_id == [2, 7]
        if not frozen:
            for model, source, why in [
                (build, "run", "has adapters without their base"),
                (lambda: jobs.model("llama"), "out", "is a PEFT adapter, and the model has none"),
            ]:
                with pytest.raises(tpuloop.ConfigError, match=why):
                    jobs.fit(model, jobs.rows("llama"), run_dir="refused", init_from=source)

    output_of(check)


def test_a_merge_into_fp32_is_not_rounded_to_the_bases_16_bits():
    def check(jobs):
        base = pretrained(jobs, dtype=torch.bfloat16)
        model = jobs.fit(lambda: jobs.lora(base().bfloat16()), jobs.rows("llama")).model
        export(jobs, "out", "--merge", "--dtype", "fp32")
        merged = jobs.tf.AutoModelForCausalLM.from_pretrained("out").state_dict()
        assert_same(merged, model.float().merge_and_unload().state_dict())

    output_of(check)
