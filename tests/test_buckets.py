"""The real s3fs and gcsfs, against servers that the tests start on loopback."""

import asyncio
import http.server
import itertools
import json
import os
import re
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import jobs
import pytest
import stores
import torch
from harness import (
    assert_same,
    cli,
    fit,
    isolated,
    job,
    losses,
    on_ranks,
    python,
    rows,
    saved_steps,
    start,
)

import tpuloop
from tpuloop.checkpoint.run_folder import open_storage


@pytest.fixture(scope="module", params=stores.SERVERS)
def server(request, tmp_path_factory):
    with stores.serving(request.param, tmp_path_factory.mktemp("store")) as port:
        yield request.param, port


ONLY_S3 = pytest.mark.parametrize("server", ["s3"], indirect=True)  # GCS's serves one at a time


@pytest.fixture
def bucket(server):
    with stores.new_bucket(*server) as link:
        link.env["FSSPEC_CONFIG_DIR"] = Path.cwd()
        # The clients' own retries are off, so that it is tpuloop's that are tested.
        options = {"token": "anon", "project": "test"}
        s3 = {"config_kwargs": {"retries": {"max_attempts": 0}}}
        Path("fsspec.json").write_text(json.dumps({"gs": options, "gcs": options, "s3": s3}))
        Path("impatient.py").write_text(
            "import gcsfs.retry, s3fs\n"
            "from tpuloop.checkpoint import bucket\n"
            "bucket.SLICE_BYTES = 2**17\n"
            "from test_damage import WithTokenizer\n"
            "s3fs.S3FileSystem.retries = 1\n"
            "gcsfs.retry.is_retriable = lambda _: False\n"
        )
        job(engine="impatient.WithTokenizer", run_dir=link.url, checkpoint__every_steps=3)
        yield link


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


@ONLY_S3
def test_a_long_outage_is_an_error_and_never_damage_or_an_empty_run(bucket):
    bucket.cut_at = b"step-00000006"
    result = train(bucket, "parallel.timeout_s=4").wait()
    assert result.code == 175 and "step 6 was not saved: cannot upload" in result.err

    result = train(bucket, "parallel.timeout_s=4").wait()
    assert result.code == 175 and "cannot list" in result.err and "step 1/" not in result.out
    bucket.down = False
    result = train(bucket).wait().ok()
    assert "Resumed at step 3" in result.out and "damaged" not in result.err
    assert_like_a_straight_run(bucket)


@ONLY_S3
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
        data = bytes(range(256)) * (65 * 2**12)  # 65 MiB, which is too much for one request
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


LARGE = "model.width=30000", "train.steps=3", "data.eval=null"  # 3.6 MB, in about 30 parts


def files_of(bucket, folder):
    url = bucket.url
    return isolated(lambda: open_storage(url).list(f"checkpoints/{folder}"), env=bucket.env)


def assert_like_a_large_run_on_a_disk(bucket):
    fit("run_dir=straight", *LARGE)
    assert_same(contents(bucket)[0], tpuloop.load("straight"))


def test_an_outage_among_the_parts_is_waited_out(bucket):
    bucket.cut_at = b"rank-00000-00020"
    child = train(bucket, *LARGE)
    child.wait_for(lambda: "Trying again" in child.text("err"))
    bucket.down = False
    assert child.wait().ok().err.count("Trying again") < 8
    assert len(files_of(bucket, "step-00000003-0001")) > 25
    assert_like_a_large_run_on_a_disk(bucket)


@ONLY_S3
def test_at_least_8_transfers_are_in_flight_and_no_more_than_16(bucket):
    def count():
        import impatient  # noqa: F401
        import s3fs

        now, most, call = {}, {}, s3fs.S3FileSystem._call_s3

        async def counted(client, method, *arguments, **keywords):
            now[method] = now.get(method, 0) + 1
            most[method] = max(most.get(method, 0), now[method])
            await asyncio.sleep(0.2 * ("safetensors" in keywords.get("Key", "")))
            try:
                return await call(client, method, *arguments, **keywords)
            finally:
                now[method] -= 1

        s3fs.S3FileSystem._call_s3 = counted
        for _ in range(2):
            tpuloop.Engine("job.yaml", *LARGE).fit()
        return most

    most = isolated(lambda: sys.path.insert(0, ".") or count(), env=bucket.env)
    assert 8 <= most["put_object"] <= 16 and 8 <= most["get_object"] <= 16


@ONLY_S3
def test_a_slow_upload_that_moves_is_no_stall_and_a_late_outage_in_it_is_retried(bucket):
    bucket.rate, bucket.cut_at = 300_000, b"manifest.json"
    one_part = "from tpuloop.checkpoint import bucket\nbucket.SLICE_BYTES = 2**30\n"
    Path("impatient.py").write_text(Path("impatient.py").read_text() + one_part)
    child = train(bucket, *LARGE, "model.width=15000", "parallel.timeout_s=3")
    child.wait_for(lambda: "Trying again" in child.text("err"))
    bucket.down = False
    child.wait().ok()


def test_a_request_that_drains_slowly_from_the_links_buffers_is_sent_once(bucket):
    url, bucket.rate = bucket.url, 3 * 10**6

    def upload():
        import aiohttp
        import gcsfs.core
        import impatient  # noqa: F401
        import s3fs

        s3fs.S3FileSystem.read_timeout = 0.3  # for the clients' 15 s and 60 s
        gcsfs.core.DEFAULT_REQUESTS_TIMEOUT = aiohttp.ClientTimeout(sock_read=0.3)
        storage = open_storage(url, retry_s=0)  # so that a retry is an error
        storage.replace("data", bytes(6 * 10**6))
        return storage.list("")

    assert isolated(lambda: sys.path.insert(0, ".") or upload(), env=bucket.env) == {
        "data": 6 * 10**6
    }


@ONLY_S3
def test_a_slow_upload_is_not_taken_for_silence_where_the_kernel_counts_no_bytes(bucket):
    url, bucket.rate = bucket.url, 10**6

    def upload():
        import socket

        from tpuloop.checkpoint import bucket as module

        del socket.TCP_INFO  # as on macOS
        module.LEAST_SILENCE_S = 0.3
        open_storage(url, retry_s=0).replace("data", bytes(10**6))
        module.LEAST_SILENCE_S = 15
        return open_storage(url).list("")

    assert isolated(upload, env=bucket.env) == {"data": 10**6}


@pytest.mark.parametrize("server", ["gs"], indirect=True)
def test_a_users_own_timeout_for_gcsfs_holds(bucket):
    url, bucket.rate = bucket.url, 10**6

    def upload():
        import aiohttp
        import fsspec.config
        import impatient  # noqa: F401

        fsspec.config.conf["gs"]["session_kwargs"] = {"timeout": aiohttp.ClientTimeout(total=0.3)}
        with pytest.raises(tpuloop.Error) as caught:
            open_storage(url, retry_s=0).replace("data", bytes(10**6))
        return str(caught.value)

    assert "Timeout" in isolated(lambda: sys.path.insert(0, ".") or upload(), env=bucket.env)


@pytest.mark.parametrize(
    ("server", "comes_back"), [("gs", True), ("s3", False)], indirect=["server"]
)
def test_a_link_that_falls_silent_is_retried_and_named(bucket, comes_back):
    bucket.cut_at, bucket.hangs = b"rank-00000-00020", True
    quick = "from tpuloop.checkpoint import bucket\nbucket.LEAST_SILENCE_S = 0\n"
    Path("impatient.py").write_text(Path("impatient.py").read_text() + quick)
    child = train(bucket, *LARGE, "parallel.timeout_s=12")
    child.wait_for(lambda: "no byte has moved for 2 s. Trying again" in child.text("err"))
    if comes_back:
        bucket.down = False
        child.wait().ok()
        assert_like_a_large_run_on_a_disk(bucket)
    else:
        result = child.wait()
        assert result.code == 175 and re.search("was not saved: .* no byte has moved", result.err)


@ONLY_S3
def test_an_upload_that_has_stopped_is_a_stall(bucket):
    bucket.cut_at, bucket.hangs = b"rank-00000-00020", True
    result = train(bucket, *LARGE, "parallel.timeout_s=2").wait()
    assert result.code == 175 and "waiting for a checkpoint to be written" in result.err


@ONLY_S3
def test_a_datasets_reads_do_not_pass_for_a_saves_progress(bucket):
    url, bucket.rate = bucket.url, 10**6

    def moved():
        import fsspec

        storage = open_storage(url)
        storage.replace("data", bytes(10**6))

        def during(read):
            """A connection is counted only while it is open."""
            before = storage.on_the_wire()
            with ThreadPoolExecutor(1) as pool:
                reading = pool.submit(read)
                while not wait([reading], 0.01).done:
                    storage.on_the_wire()
            assert len(reading.result()) == 10**6
            return storage.on_the_wire() - before

        by_dataset = during(lambda: fsspec.url_to_fs(url)[0].cat_file(f"{url}/data"))
        return by_dataset, during(lambda: storage.read("data", 10**6))

    by_dataset, by_us = isolated(moved, env=bucket.env)
    assert by_dataset < 10**3 and by_us > 10**5


@ONLY_S3
@pytest.mark.parametrize("shard", [False, True])
def test_ranks_share_the_writing(bucket, shard):
    settings = *LARGE, "model.dropout=0", f"parallel.shard={shard}"
    on_ranks(2, "train", "job.yaml", *settings, env=bucket.env).ok()
    sizes = files_of(bucket, "step-00000003-0001")
    shares = [sum(v for k, v in sizes.items() if k.startswith(f"rank-0000{n}")) for n in (0, 1)]
    assert 0.6 < shares[0] / shares[1] < 1.6 and sum(shares) < 3.7e6
    on_ranks(2, "train", "job.yaml", *settings, "run_dir=disk").ok()
    assert_same(contents(bucket)[0], tpuloop.load("disk"))


@ONLY_S3
def test_after_any_operation_on_a_bucket_the_next_launch_finds_a_whole_checkpoint(bucket, capsys):
    """Each operation is repeated in a folder, which is then copied as a kill would leave it."""
    changes = {"checkpoint": {"every_steps": 1, "keep_last": 1}, "train__steps": 2}
    url = bucket.url

    def mirrored():
        from tpuloop.checkpoint import bucket as module
        from tpuloop.checkpoint import history
        from tpuloop.checkpoint.bucket import Bucket

        module.SLICE_BYTES, history.SEGMENT_BYTES = 200, 1
        mirror, lock, numbers = open_storage("mirror"), threading.Lock(), itertools.count()

        def around(name, call):
            def wrapped(storage, *arguments):
                call(storage, *arguments)
                with lock:
                    getattr(mirror, name)(*arguments)
                    shutil.copytree("mirror", f"instants/{next(numbers):03}")

            setattr(Bucket, name, wrapped)

        for name in ("replace", "create", "remove"):
            around(name, getattr(Bucket, name))
        fit(run_dir=url, **changes)

    isolated(mirrored, env=bucket.env)
    fit("run_dir=straight", **changes)
    committed = []
    for instant in sorted(Path("instants").iterdir()):
        committed.append(max(saved_steps(instant), default=0))
        fit(f"run_dir={instant}", **changes)
        out, err = capsys.readouterr()
        assert "warning" not in err and (f"Resumed at step {committed[-1]} " in out) == any(
            committed
        )
        assert_same(tpuloop.load(instant), tpuloop.load("straight"))
        assert losses(instant) == losses("straight")
    assert committed == sorted(committed) and committed.count(1) > 8 and committed.count(2) > 8


@ONLY_S3
def test_uploads_that_a_kill_has_left_are_aborted(bucket):
    name = bucket.url.split("/")[2]

    def uploads(*keys):
        import s3fs

        client = s3fs.S3FileSystem()
        for key in keys:
            client.call_s3("create_multipart_upload", Bucket=name, Key=key)
        return [each["Key"] for each in client.list_multipart_uploads(name)]

    isolated(
        uploads,
        "my run/checkpoints/step-00000001-0001/rank-00000.safetensors",
        "my runs/x",
        env=bucket.env,
    )
    train(bucket).wait().ok()
    assert isolated(uploads, env=bucket.env) == ["my runs/x"]


class Remote(jobs.Points):
    """Its noise is in the bucket. It keeps its client, or else makes one wherever it is read."""

    def __init__(self, url, keeps):
        import fsspec

        super().__init__()
        self.url, client = f"{url}/noise", fsspec.url_to_fs(url)[0]
        client.pipe_file(self.url, b"0.1")
        self.client, self.lock = (client, None) if keeps else (None, threading.Lock())

    def __getitem__(self, index):
        import fsspec

        assert torch.utils.data.get_worker_info() is not None
        self.noise = float((self.client or fsspec.url_to_fs(self.url)[0]).cat_file(self.url))
        return super().__getitem__(index)


@pytest.mark.parametrize("keeps", [True, False], ids=["a kept client", "no pickle"])
def test_workers_read_the_bucket_that_the_run_is_in(bucket, keeps):
    data = {"_target_": "test_buckets.Remote", "url": bucket.url, "keeps": keeps}
    job(run_dir=bucket.url, data__train=data, data__workers=2, data__eval=None, train__steps=3)
    assert "warning" not in train(bucket).wait().ok().err
    fit("run_dir=straight", "train.steps=3")
    assert_same(contents(bucket)[0]["model"], tpuloop.load("straight")["model"])


def test_verify_tries_the_bucket_and_leaves_the_run_as_it_was(bucket):
    def listing():
        return isolated(lambda url=bucket.url: open_storage(url).list(""), env=bucket.env)

    train(bucket, fault="stop step 2").wait().ok()
    before = listing()
    assert (
        "can be listed, written" in cli("verify", "job.yaml", "--steps", 0, env=bucket.env).ok().out
    )
    assert listing() == before


def test_a_refusal_is_tried_once_more_with_the_credentials_as_they_are_then():
    keys = []

    class Store(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            keys.append(re.search(r"Credential=(\w+)", self.headers["Authorization"])[1])
            self.send_error(403)

        def log_message(self, *_):
            pass

    def launch_twice():
        for key in ("OLD", "NEW"):
            os.environ["AWS_ACCESS_KEY_ID"] = key
            with pytest.raises(tpuloop.CheckpointError) as caught:
                fit("run_dir=s3://bucket/run")
            assert caught.value.status == 1

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "NO_PROXY": "127.0.0.1",
        }
        isolated(launch_twice, env={**env, "AWS_SECRET_ACCESS_KEY": "dummy"})
        server.shutdown()
    assert keys == ["OLD", "OLD", "OLD", "NEW"]


@pytest.mark.parametrize("server", ["gs"], indirect=True)
def test_a_token_service_that_does_not_answer_is_an_outage_and_one_that_refuses_is_not(bucket):
    def write(url):
        import fsspec.config
        import gcsfs.retry
        from google.auth import credentials, exceptions

        class Tokens(credentials.Credentials):
            def refresh(self, request):
                if errors:
                    raise errors.pop()
                self.token = "dummy"

        tokens, errors, gcsfs.retry.is_retriable = Tokens(), [], lambda _: False
        fsspec.config.conf["gs"] = fsspec.config.conf["gcs"] = {"token": tokens, "project": "test"}
        storage = open_storage(url)
        tokens.token, errors[:] = None, [exceptions.RefreshError(exceptions.TransportError())] * 2
        storage.write("file", [b"1"])
        tokens.token, errors[:] = None, [exceptions.RefreshError("invalid_grant")] * 9
        with pytest.raises(tpuloop.CheckpointError) as caught:
            storage.write("file", [b"2"])
        return caught.value.status

    assert isolated(write, bucket.url, env=bucket.env) == 1
