"""Real processes, and talking to them over real sockets."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parents[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


class Process:
    def __init__(self, module, *arguments, env=None):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (env or {}),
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

    def wait_for_url(self):
        def announced():
            assert self.popen.poll() is None, self.log
            return re.search(r"^Serving .* at (http://\S+)$", self.log, re.MULTILINE)

        return wait_until(announced, 600)[1]


class Client(httpx.Client):
    def __init__(self, process):
        super().__init__(base_url=process.wait_for_url(), timeout=120, trust_env=False)
        self.process = process

    def ok(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        with self.stream("POST", path, json=body) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"] == "text/event-stream"
            yield from parse_events(response.iter_text())


def parse_events(chunks):
    """Lines end only at a newline: JSON may hold other characters that Python splits at."""
    pending = ""
    for chunk in chunks:
        *frames, pending = (pending + chunk).split("\n\n")
        for frame in frames:
            data = frame.removeprefix("data: ")
            yield data if data == "[DONE]" else json.loads(data)
    assert not pending


@contextmanager
def launched(model, *flags, env=None):
    with (
        Process("launcher", "--model-id", model, "--port", 0, *flags, env=env) as process,
        Client(process) as client,
    ):
        yield client
