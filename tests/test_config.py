import functools
import sys
from pathlib import Path

import jobs
import pytest
import torch
import yaml
from harness import cli, config, fit, job, python

import tpuloop
from tpuloop import cli as command_line
from tpuloop.config.loader import load_config

pytestmark = pytest.mark.core

MINIMAL = "run_dir: run\ndata: {batch_size: 8}\ntrain: {steps: 3}\n"


def read(text, *overrides, encoding="utf-8"):
    Path("c.yaml").write_bytes(text.encode(encoding))
    return load_config("c.yaml", *overrides)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=3", "train.stepz is not a setting. Did you mean steps?"),
        ("batch_size=3", "Did you mean data.batch_size or eval.batch_size?"),
        ("train.steps=many", "train.steps should be a valid integer, not 'many'"),
        ("train.steps=2.5", "train.steps should be a valid integer"),
        ("train.steps=true", "train.steps should be a valid integer"),
        ("train.steps=null", "needs a length"),
        ("train.epochs=2", "not both"),
        ("train=3", "train should be a mapping"),
        ("data.batch_size=0", "greater than or equal to 1"),
        ("train.accumulate=3", "Use 6 or 9."),
        ("train.precision=fp16", "needs CUDA"),
        ("device=npu", "should be auto, tpu, xla"),
        ("train.compile_cache=false", "train.compile_cache should be auto, a folder, a bucket, or"),
        ("train.compile=maybe", "train.compile should be true, false or auto, not 'maybe'"),
        ("parallel.processes=all", "parallel.processes should be auto, or a whole number"),
        ("parallel.processes=0", "parallel.processes should be auto, or a whole number"),
        ("parallel.processes=true", "parallel.processes should be auto, or a whole number"),
        ("device=cuda:64", "there is no cuda:64"),
        ("run_dir=runs/${name}", "${...} is not expanded"),
        ("run_dir=ftp://host/run", "gs://bucket"),
        ("seed", "write it as dotted.key=value"),
        ("model=null", "model is required"),
        ("model={width: 3}", "needs a `_target_`"),
        ("model._target_=jbos.Net", "no module jbos"),
        ("model._target_=jobs.Nett", "jobs has no Nett. Did you mean Net?"),
        ("model._target_=broken.Net", "importing broken raised ModuleNotFoundError"),
        ("model._target_=jobs.Box", "should be a torch Module"),
        ("model.widht=3", "model.widht: Net has no such argument. Did you mean width?"),
        ("model={_target_: torch.nn.LazyLinear, out_features: 3}", "has no values yet"),
        ("optimizer.lr=fast", "optimizer: calling AdamW raised TypeError"),
        ("optimizer._target_=torch.optim.LBFGS", "needs a closure"),
        ("scheduler={_target_: torch.optim.lr_scheduler.ReduceLROnPlateau}", "needs eval.best"),
        (
            "scheduler={_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 1, total_steps: 5}",
            "ends at step 5",
        ),
        ("data.train.length=0", "data.train is empty"),
        ("data.eval.length=0", "data.eval is empty"),
        ("eval.best=eval/accuracy", "needs eval.mode"),
        ("eval.patience=2", "needs eval.best"),
        ("engine=jobs.Net", "not a subclass of tpuloop.Engine"),
        ("resume_from=nowhere", "there is no checkpoint in"),
    ],
)
def test_bad_input_gets_one_message_and_touches_nothing(override, message, capsys):
    Path("broken.py").write_text("import not_installed_anywhere")
    assert command_line.main(["train", job(), override]) == 2
    err = capsys.readouterr().err
    assert message in err and err.count("\n") == 1
    assert not Path("run").exists()


def test_the_compile_cache_may_be_null():
    assert read(MINIMAL, "train.compile_cache=null").train.compile_cache is None
    assert read(MINIMAL.replace("3}", "3, compile_cache: null}")).train.compile_cache is None


def test_the_real_command_exits_2_for_a_missing_config():
    result = python("-m", "tpuloop.train", "absent.yaml")
    assert result.code == 2 and "cannot read the config absent.yaml" in result.err


def test_numbers_are_numbers_at_any_depth_and_text_stays_text():
    params = "params: {a: [{lr: 1e-3}], b: 10_000, c: '1e-3', d: 007, e: 12:30, f: 2024-01-02}"
    loaded = read(MINIMAL + params, "params.g.h=3E-4", "train.steps=1e4", "run_dir=1e3")
    expected = {"a": [{"lr": 0.001}], "b": 10000, "c": "1e-3", "d": "007", "e": "12:30"}
    assert loaded.params == {**expected, "f": "2024-01-02", "g": {"h": 0.0003}}
    assert loaded.train.steps == 10000 and type(loaded.train.steps) is int
    assert loaded.run_dir == "1e3"


def test_the_resolved_config_reads_back_the_same():
    params = {"text": ["1e-3", "no", "é: #", "007", "null"], "small": 1e-9, 3: None}
    params = {"inner": params}
    fit(params=params)
    assert load_config("run/config.yaml") == tpuloop.Engine(config(params=params)).config
    assert yaml.safe_load(Path("run/config.yaml").read_text())["params"] == params


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_the_same_config(encoding):
    text = MINIMAL + "params: {name: Zoë}\n"
    assert read(text.replace("\n", "\r\n"), encoding=encoding) == read(text)


def test_an_override_does_not_reach_through_an_alias():
    loaded = read(MINIMAL + "params: {a: &x {n: 1}, b: *x, c: {<<: *x, m: 2}}", "params.a.n=5")
    assert loaded.params == {"a": {"n": 5}, "b": {"n": 1}, "c": {"n": 1, "m": 2}}


BOMB = "params:\n  a0: &a0 [x, x]\n" + "".join(
    f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 5: `seed` was already set on line 4"),
        ("log:\n\tevery_steps: 1", "line 5: YAML does not allow a tab"),
        ("params: [1", "line 4"),
        ("log:\n  every_step: 1", "line 5: log.every_step is not a setting"),
        ("seed: '0'", "line 4: seed should be a valid integer"),
        ("params: !!python/object/apply:os.getcwd []", "line 4: could not determine a constructor"),
        ("params: " + "[" * 5000, "nest more than 32 deep"),
        ("params: &a {b: *a}", "nest more than 32 deep"),
        (BOMB, "expands to more than 100,000 values"),
        ("#" * 300_000, "over the limit of 256 KiB"),
        ("params: {name: Zoë}", "Save it as UTF-8"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(text, message):
    with pytest.raises(tpuloop.ConfigError, match=message):
        read(MINIMAL + text, encoding="latin-1")


def test_a_no_break_space_from_a_web_page_is_pointed_out():
    with pytest.raises(tpuloop.ConfigError, match="no-break space"):
        read("seed:\xa00\n" + MINIMAL)


def test_modules_beside_the_config_are_importable():
    Path("a folder").mkdir()
    Path("a folder/beside.py").write_text("from jobs import Net")
    cli("train", job("a folder/job.yaml", model={"_target_": "beside.Net"})).ok()
    assert tpuloop.load("run")["step"] == 12


def test_instantiate_nests_and_takes_args_and_partials():
    layer = {"_target_": "torch.nn.Linear", "_args_": [2], "out_features": 3}
    model = tpuloop.instantiate({"_target_": "torch.nn.Sequential", "_args_": [layer]})
    assert model[0].weight.shape == (3, 2)
    make = tpuloop.instantiate({"_target_": "torch.optim.SGD", "_partial_": True, "lr": 1}, lr=2)
    assert isinstance(make, functools.partial) and make(model.parameters()).defaults["lr"] == 2


def test_a_folder_with_someone_elses_config_is_not_overwritten():
    name = job("config.yaml", run_dir=".")
    before = Path(name).read_text()
    with pytest.raises(tpuloop.ConfigError, match="would be overwritten"):
        tpuloop.Engine(name).fit()
    assert Path(name).read_text() == before


def test_state_that_cannot_be_saved_is_refused_by_the_first_step():
    class Late(jobs.Job):
        def setup(self):
            self.box = self.state.track("box", jobs.Box())

        def after_step(self):
            self.box.value = [{"handle": object()}]

    engine = Late(config())
    with pytest.raises(tpuloop.CheckpointError, match=r"box/value/0/handle: it is a builtins\.obj"):
        engine.fit()
    assert engine.state.step == 1


def test_tracking_too_late_to_be_restored_is_refused():
    class Late(jobs.Job):
        def after_step(self):
            self.state.track("box", jobs.Box())

    with pytest.raises(tpuloop.ConfigError, match="belongs in setup"):
        Late(config()).fit()


def test_an_optimizer_over_other_parameters_is_refused():
    class Stray(jobs.Job):
        def build_optimizer(self, model):
            return torch.optim.SGD(jobs.Net().parameters())

    with pytest.raises(tpuloop.ConfigError, match="unused or unsaved"):
        Stray(config()).fit()


@pytest.mark.parametrize("target", ["peft.LoraConfig", "lora.build"])
def test_a_missing_library_is_named_with_its_install_command(target, monkeypatch):
    Path("lora.py").write_text("def build():\n    import peft\n")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(tpuloop.ConfigError, match=r"model.*pip install peft$"):
        fit(model={"_target_": target})
    assert not Path("run").exists()
