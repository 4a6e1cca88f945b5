"""The real s3fs and gcsfs, against servers that the tests start on loopback."""

import contextlib
import json
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import urllib.request
import uuid
from pathlib import Path

import pytest
from harness import assert_same, cli, fit, free_port, isolated, job, python, rows, start, until

import tpuloop
from tpuloop.checkpoint.run_folder import open_storage

SERVERS = {
    "s3": "-m moto.server -H 127.0.0.1 -p {port}",
    "gs": "-m gcp_storage_emulator start --host 127.0.0.1 --port {port} --in-memory",
}


class Link(socketserver.ThreadingTCPServer):
    """Stands between a run and its store, so that a test can cut the line."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Relay)
        self.port, self.down, self.cut_at = port, False, None


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        link = self.server
        with (
            socket.create_connection(("127.0.0.1", link.port)) as store,
            contextlib.suppress(OSError),
        ):
            other = {self.request: store, store: self.request}
            while True:
                for end in select.select(list(other), [], [], 60)[0] or [None]:
                    data = end and end.recv(2**20)
                    if data and link.cut_at and end is self.request and link.cut_at in data:
                        link.down, link.cut_at = True, None
                    if not data or link.down:
                        return
                    other[end].sendall(data)


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module", params=SERVERS)
def server(request, tmp_path_factory):
    port = free_port()
    command = [sys.executable, *SERVERS[request.param].format(port=port).split()]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("store"), **quiet) as process:
        try:
            until(lambda: answers(port), timeout=90)
            yield request.param, port
        finally:
            process.kill()


@pytest.fixture
def bucket(server):
    """A new bucket: the link to it, with `url` and the `env` that reaches it."""
    scheme, port = server
    name, direct = f"b{uuid.uuid4().hex}", f"http://127.0.0.1:{port}"
    if scheme == "s3":
        make = urllib.request.Request(f"{direct}/{name}", method="PUT")
    else:
        body, headers = json.dumps({"name": name}).encode(), {"Content-Type": "application/json"}
        make = urllib.request.Request(f"{direct}/storage/v1/b?project=test", body, headers)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(make, timeout=30).close()

    with Link(port) as link:
        threading.Thread(target=link.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{link.server_address[1]}"
        link.url = f"{scheme}://{name}/my run"
        link.env = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint,
            "STORAGE_EMULATOR_HOST": endpoint,
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it would ask Google about the bucket
            "NO_PROXY": "127.0.0.1",
            "FSSPEC_CONFIG_DIR": Path.cwd(),
        }
        # The clients' own retries are off, so that it is tpuloop's that are tested.
        options = {"token": "anon", "project": "test"}
        s3 = {"config_kwargs": {"retries": {"max_attempts": 0}}}
        Path("fsspec.json").write_text(json.dumps({"gs": options, "gcs": options, "s3": s3}))
        Path("impatient.py").write_text(
            "import gcsfs.retry, s3fs\n"
            "from test_damage import WithTokenizer\n"
            "s3fs.S3FileSystem.retries = 1\n"
            "gcsfs.retry.is_retriable = lambda _: False\n"
        )
        job(engine="impatient.WithTokenizer", run_dir=link.url, checkpoint__every_steps=3)
        yield link
        link.shutdown()


def train(bucket, *overrides, fault="none"):
    return start("train", "job.yaml", *overrides, env={**bucket.env, "FAULT": fault})


def contents(bucket):
    url = bucket.url

    def read():
        storage = open_storage(url)
        names = sorted(storage.list("checkpoints"))
        assert b"run_dir" in storage.read("config.yaml", 10**6)
        lines = storage.read("metrics.jsonl", 10**6).splitlines()
        return dict(tpuloop.load(url)), list(map(json.loads, lines)), names

    return isolated(read, env=bucket.env)


def assert_like_a_straight_run(bucket):
    fit("run_dir=straight")
    saved, history, names = contents(bucket)
    assert_same(saved, tpuloop.load("straight"))
    assert history == rows("straight")
    return names


def test_a_run_lives_in_a_bucket_with_no_local_state(bucket):
    assert train(bucket, fault="kill step 8").wait().code == -signal.SIGKILL
    assert "Resumed at step 6" in train(bucket, "checkpoint.keep_last=2").wait().ok().out
    assert assert_like_a_straight_run(bucket) == ["step-00000009-0002", "step-00000012-0002"]
    assert not list(Path().glob("*:*"))
    cli("rewind", bucket.url, 9, env=bucket.env).ok()
    assert "set aside" in cli("inspect", bucket.url, env=bucket.env).ok().out


def test_an_outage_in_mid_save_is_waited_out(bucket):
    bucket.cut_at = b"vocab.txt"
    child = train(bucket)
    child.wait_for(lambda: "Trying again" in child.text("err"))
    bucket.down = False
    child.wait().ok()
    assert_like_a_straight_run(bucket)


def test_a_long_outage_is_an_error_and_never_damage_or_an_empty_run(bucket):
    bucket.cut_at = b"step-00000006"
    result = train(bucket, "parallel.timeout_s=10").wait()
    assert result.code == 1 and "step 6 was not saved: cannot upload" in result.err

    result = train(bucket, "parallel.timeout_s=4").wait()
    assert result.code == 1 and "cannot list" in result.err and "step 1/" not in result.out
    bucket.down = False
    result = train(bucket).wait().ok()
    assert "Resumed at step 3" in result.out and "damaged" not in result.err
    assert_like_a_straight_run(bucket)


def test_a_later_launch_takes_over_and_the_earlier_one_commits_nothing_more(bucket):
    earlier = train(bucket, fault="pause step 5")
    earlier.wait_for(Path("paused").exists)
    train(bucket).wait().ok()
    Path("paused").unlink()
    result = earlier.wait()
    assert result.code == 1 and "a later launch has taken over" in result.err
    assert_like_a_straight_run(bucket)
    listed = json.loads(cli("inspect", bucket.url, "--json", env=bucket.env).ok().out)
    whole = [row["path"][-4:] for row in listed["checkpoints"] if row["status"] == "ok"]
    assert whole == ["0002"] * 3


def test_a_large_file_goes_up_and_comes_back_in_pieces(bucket):
    def round_trip():
        data = bytes(range(256)) * (33 * 2**12)  # 33 MiB, and 32 are moved at a time
        storage = open_storage(url)
        storage.write("big", [data[:100], memoryview(data)[100:]])
        return storage.read("big", len(data)) == data

    url = bucket.url
    assert isolated(round_trip, env=bucket.env)


@pytest.mark.parametrize(("scheme", "package"), [("gs", "gcsfs"), ("s3", "s3fs")])
def test_a_missing_extra_names_its_install_command(scheme, package):
    script = f"import sys; sys.modules['{package}'] = None; import tpuloop.__main__"
    result = python("-c", script, "inspect", f"{scheme}://bucket/run")
    assert result.code == 2 and f"pip install {package}" in result.err
