"""Object stores on loopback, behind a link that can be cut or slowed. benchmarks/ uses them too."""

import contextlib
import json
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request
import uuid

SERVERS = {
    "s3": "-m moto.server -H 127.0.0.1 -p {port}",
    "gs": "-m gcp_storage_emulator start --host 127.0.0.1 --port {port} --in-memory",
}


class Link(socketserver.ThreadingTCPServer):
    """Stands between a run and its store. `rate` limits each connection, in bytes a second."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Relay)
        self.port, self.down, self.cut_at, self.rate = port, False, None, None
        self.hangs = False  # it takes nothing, and closes nothing


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        link = self.server
        with (
            socket.create_connection(("127.0.0.1", link.port)) as store,
            contextlib.suppress(OSError),
        ):
            other, free_at = {self.request: store, store: self.request}, 0.0
            while True:
                for end in select.select(list(other), [], [], 60)[0] or [None]:
                    data = end and end.recv(int(link.rate / 20) if link.rate else 2**20)
                    if data and link.cut_at and end is self.request and link.cut_at in data:
                        link.down, link.cut_at = True, None
                    while link.down and link.hangs:
                        time.sleep(0.05)
                    if not data or link.down:
                        return
                    if link.rate:
                        free_at = max(free_at, time.monotonic() - 0.01) + len(data) / link.rate
                        time.sleep(max(0, free_at - time.monotonic()))
                    other[end].sendall(data)


@contextlib.contextmanager
def serving(scheme, folder):
    """Gives the store's port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *SERVERS[scheme].format(port=port).split()]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, **quiet) as process:
        try:
            deadline = time.monotonic() + 90
            while not _answers(port):
                assert time.monotonic() < deadline, "the store did not start"
                time.sleep(0.05)
            yield port
        finally:
            process.kill()


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def new_bucket(scheme, port):
    """The link to it, with a `url` inside it and the `env` that reaches it."""
    name, direct = f"b{uuid.uuid4().hex}", f"http://127.0.0.1:{port}"
    if scheme == "s3":
        make = urllib.request.Request(f"{direct}/{name}", method="PUT")
    else:
        body, headers = json.dumps({"name": name}).encode(), {"Content-Type": "application/json"}
        make = urllib.request.Request(f"{direct}/storage/v1/b?project=test", body, headers)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(make, timeout=30).close()

    with Link(port) as link:
        threading.Thread(target=link.serve_forever, args=[0.05], daemon=True).start()
        endpoint = f"http://127.0.0.1:{link.server_address[1]}"
        link.url = f"{scheme}://{name}/my run"
        link.env = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": endpoint,
            "STORAGE_EMULATOR_HOST": endpoint,  # being plain HTTP, it is all that gcsfs talks to
            "NO_PROXY": "127.0.0.1",
        }
        try:
            yield link
        finally:
            link.hangs = False
            link.shutdown()
