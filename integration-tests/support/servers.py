"""Real processes, and talking to them over real sockets."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parents[2]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Process:
    def __init__(self, module, *arguments, env=None):
        """`module` may also be a program's path. A PYTHONPATH in `env` goes before our own."""
        env = dict(env or {})
        if "PYTHONPATH" in env and (inherited := os.environ.get("PYTHONPATH")):
            env["PYTHONPATH"] = f"{env['PYTHONPATH']}{os.pathsep}{inherited}"
        program = [module] if isinstance(module, Path) else [sys.executable, "-P", "-m", module]
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.popen = subprocess.Popen(
            [*program, *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | env,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.terminate()
        try:
            self.popen.wait(10)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            self.popen.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def children(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def components(self, name):
        """A launcher's "router" or "shard" processes, in order of rank."""
        found = []
        for child in psutil.Process(self.popen.pid).children():
            with suppress(psutil.Error):
                if f"outrider_{name}" in (command := child.cmdline()):
                    found.append((command, child))
        return [child for _, child in sorted(found, key=lambda pair: pair[0])]

    def wait_for_url(self, words="Serving .* at"):
        def announced():
            assert self.popen.poll() is None, self.log
            return re.search(rf'{words} ((?:http|unix):[^\s"]+)', self.log)

        return wait_until(announced, 600)[1]


class Client(httpx.Client):
    def __init__(self, process):
        url, transport = process.wait_for_url(), None
        if url.startswith("unix:"):
            url, transport = "http://localhost", httpx.HTTPTransport(uds=url.removeprefix("unix:"))
        super().__init__(base_url=url, transport=transport, timeout=120, trust_env=False)
        self.process = process

    def ok(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def metrics(self):
        """Each sample's value, by its name and labels as they are written."""
        lines = self.get("/metrics").text.splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in pairs}

    def events(self, path, **body):
        with self.stream("POST", path, json=body) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"] == "text/event-stream"
            yield from parse_events(response.iter_text())


@contextmanager
def open_request(router, path, **body):
    """Sent on a socket of its own, and never read."""
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    with socket.create_connection((router.base_url.host, router.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
        for _ in range(3):  # turns of the router's loop, so that no later request overtakes it
            router.get("/health")
        yield connection


def parse_events(chunks):
    """Lines end only at a newline: JSON may hold other characters that Python splits at."""
    pending = ""
    for chunk in chunks:
        *frames, pending = (pending + chunk).split("\n\n")
        for data in (frame.removeprefix("data: ") for frame in frames if frame != ":"):
            yield data if data == "[DONE]" else json.loads(data)
    assert not pending


@contextmanager
def launched(model, *flags, env=None):
    with (
        Process("launcher", "--model-id", model, "--port", 0, *flags, env=env) as process,
        Client(process) as client,
    ):
        yield client
