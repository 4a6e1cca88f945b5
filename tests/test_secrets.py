"""A secret in the config is in no file of the run, and in nothing that the run prints."""

import json
from pathlib import Path

import jobs
import pytest
from harness import assert_same_run, checkpoints, cli, config, files, fit, job

import tpuloop
from tpuloop import redact
from tpuloop.checkpoint import manifest

pytestmark = pytest.mark.core
GONE = redact.WITHHELD


def points(token=None, url=None, storage_options=None, fails=False):
    if fails:
        raise OSError(f"401 for {url}, with {token}")
    return jobs.Points()


def data(secret, **more):
    url = f"https://ann:{secret}-1@example.com/rows?page=2&X-Amz-Signature={secret}-2"
    options = {"key": f"{secret}-3", "client_kwargs": {"aws_secret_access_key": f"{secret}-4"}}
    return {
        "_target_": "test_secrets.points",
        "token": secret,
        "url": url,
        "storage_options": options,
    } | more


def places(secret):
    return [str(path) for path, content in files("run").items() if secret.encode() in content]


@pytest.mark.parametrize(
    ("given", "written"),
    [
        (
            {"Token": "a", "HF_TOKEN": "b", "db_password": 1234},
            dict.fromkeys(["Token", "HF_TOKEN", "db_password"], GONE),
        ),
        (
            {"headers": [{"Authorization": "a", "X-Api-Key": "b"}]},
            {"headers": [{"Authorization": GONE, "X-Api-Key": GONE}]},
        ),
        ({"storage_options": {"s3": {"key": "a"}}}, {"storage_options": {"s3": {"key": GONE}}}),
        ({"secret": "long enough", "_args_": ["long enough"]}, {"secret": GONE, "_args_": [GONE]}),
        ({"url": "postgres://ann:p@ss@db/x"}, {"url": f"postgres://ann:{GONE}@db/x"}),
        ({"url": "https://a.b/c?sv=1&sig=a%2F"}, {"url": f"https://a.b/c?sv=1&sig={GONE}"}),
        ({"token": True, "pad_token": "<pad>", "key": "text", "max_token": 5}, None),
        ({"url": "http://host:8080/a@b", "blob": "abfs://box@account/x"}, None),
    ],
)
def test_what_counts_as_a_secret(given, written):
    assert redact.withhold(given) == (written or given)


class LogsIn(jobs.Job):
    def after_step(self):
        self.header = f"Bearer {self.config.data.train['token']}"
        self.login = {"api_key": "from the environment"}
        super().after_step()


def test_no_file_and_no_line_has_a_secret_and_a_new_one_is_no_change(capsys, monkeypatch):
    fit("run_dir=straight")
    monkeypatch.setenv("FAULT", "stop step 5")
    for secret in ("hunter2-first", "hunter2-second"):
        LogsIn(config(engine=None, data__train=data(secret))).fit()
        assert places("hunter2") == places("from the environment") == []
    out, err = capsys.readouterr()
    assert "hunter2" not in out + err and "Changed" not in out and err == ""
    assert "Withheld from all that the run writes: data.train.storage" in out.replace(
        "token, data.train.url, data.train.", ""
    )
    assert_same_run("straight", "run")


def test_a_saved_config_names_what_must_be_given_again():
    fit(params={"hf_token": "hunter2"})
    with pytest.raises(tpuloop.ConfigError, match=r"Give params\.hf_token again"):
        tpuloop.Engine("run/config.yaml")
    assert tpuloop.Engine("run/config.yaml", "params.hf_token=new").fit().step == 12


def test_an_error_does_not_repeat_a_secret():
    result = cli("train", job(data__train=data("hunter2-first", fails=True)))
    assert result.code == 2 and "401 for https://ann:" in result.err and "hunter2" not in result.err


def test_a_run_whose_checkpoint_has_a_secret_resumes_and_is_told_once(capsys, monkeypatch):
    fit("train.steps=4", params={"password": "hunter2"})
    file = checkpoints()[-1] / "manifest.json"
    saved = manifest.parse(file.read_bytes(), "")
    saved.config["params"]["password"] = "hunter2"  # as 0.2 wrote it
    file.write_bytes(saved.to_bytes())
    for steps in (8, 12):
        fit(f"train.steps={steps}", params={"password": "hunter3"})
    out, err = capsys.readouterr()
    assert err.count("holds secrets in plain text: params.password") == 1
    assert "hunter" not in out + err and places("hunter") == [str(file)]


def test_the_command_line_that_wandb_records_has_no_secret():
    pytest.importorskip("wandb")
    from harness import python, wandb_records

    given = "params.login={password: hunter2}", "params.note=kept"
    name = job(log__to=["wandb"], train__steps=2)
    env = {"WANDB_X_DISABLE_META": "false"}  # with stats off, it still asks the machine nothing
    python("-m", "tpuloop.train", name, *given, env=env).ok()
    (file,) = Path("run").glob("wandb/offline-run-*/*.wandb")
    (arguments,) = {
        json.dumps([*r.environment.args]) for r in wandb_records(file) if r.environment.args
    }
    assert json.loads(arguments) == [name, f"params.login={GONE}", "params.note=kept"]
    assert places("hunter2") == []
