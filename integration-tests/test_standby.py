"""Standby shards, and what else a restart takes over from the shard that has died."""

import signal
from contextlib import suppress

import psutil
import pytest

from crashing import Streams, is_gone
from outrider_runtime.config import OutriderConfig
from outrider_shard.loader.download import ModelFiles
from outrider_shard.server.executors import choose_executor
from servers import launched, wait_until

READY = "a standby process is ready"
TIMINGS_KEPT = "timings are those from before the restart"
# In a standby, torch claims to be built for CUDA, and any question about a GPU is noted.
SPY = """
import sys
if "outrider_runtime.supervision.standby" in sys.orig_argv:
    class Hook:
        def find_spec(self, name, *_):
            if name == "outrider_shard.server.main":
                sys.meta_path.remove(self)
                import torch
                torch.version.cuda = "13.0"
                for asked in ("is_available", "device_count", "_lazy_init"):
                    setattr(torch.cuda, asked, noting(getattr(torch.cuda, asked)))
    def noting(function):
        def noted():
            print('{"timestamp": 0, "message": "asked about a GPU"}', file=sys.stderr)
            return function()
        return noted
    sys.meta_path.insert(0, Hook())
"""


def standbys(process):
    found = []
    for child in process.children():
        with suppress(psutil.Error):
            if "outrider_runtime.supervision.standby" in child.cmdline():
                found.append(child)
    return found


@pytest.mark.parametrize(
    ("flags", "gpus", "expected"),
    [
        ({}, 0, False),
        ({}, 1, True),
        ({"standby_shards": True}, 0, True),
        ({"standby_shards": False}, 1, False),
        ({"max_restarts": 0}, 1, False),
    ],
)
def test_by_default_only_a_gpu_host_keeps_standbys(tmp_path, flags, gpus, expected):
    config = OutriderConfig.of(**flags)
    executor = choose_executor(config, tmp_path, lambda: gpus)
    (replica,) = executor.plan(config, ModelFiles(tmp_path, None))
    assert replica.keeps_standbys is expected


@pytest.mark.slow
def test_standbys_take_over_unnoticed_and_are_replaced(checkpoint, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    flags = ("--dtype", "float32", "--num-shard", 2, "--standby-shards", "true")
    env = {"PYTHONPATH": str(tmp_path), "SHARD_TOKEN": "hunter2-hunter2-hunter2"}
    with launched(checkpoint("tiny-llama"), *flags, env=env) as client:
        process = client.process
        regex = {"grammar": {"type": "regex", "value": "[a-c]{9}"}, "do_sample": True, "seed": 1}
        constrained = client.ok("/generate", inputs="A", parameters=regex)
        wait_until(lambda: process.log.count(READY) == 2, 300)
        waiting, shards = standbys(process), process.components("shard")
        assert (len(waiting), len(shards)) == (2, 2)
        assert not any(word in str([c.cmdline() for c in waiting]) for word in ("shard", "hunter2"))
        assert "asked about a GPU" not in process.log

        with Streams(client, 20) as streams:
            streams.wait_until_all_advance()
            shards[1].kill()
            wait_until(lambda: "the shards are back" in process.log, 300)
        assert set(process.components("shard")) == set(waiting)
        assert [one.cmdline()[4] for one in process.components("shard")] == ["shard 0", "shard 1"]
        assert "asked about a GPU" in process.log  # so the spy works
        assert process.log.count(TIMINGS_KEPT) == 2
        assert client.ok("/generate", inputs="A", parameters=regex) == constrained

        wait_until(lambda: len(standbys(process)) == 2)
        children = process.children()
        process.popen.kill()
        wait_until(lambda: all(map(is_gone, children)))


@pytest.mark.slow
def test_a_lost_standby_costs_only_time_and_one_that_waits_delays_no_stop(checkpoint):
    with launched(checkpoint("tiny-llama"), "--standby-shards", "true") as client:
        process, body = client.process, {"prompt": "Salt", "seed": 1}
        choices = client.ok("/v1/completions", **body)["choices"]
        wait_until(lambda: standbys(process))[0].kill()
        wait_until(lambda: "the standby of shard 0 was ended by SIGKILL" in process.log)
        assert "restarting" not in process.log
        process.components("shard")[0].kill()
        wait_until(lambda: "the shards are back" in process.log, 300)
        assert client.ok("/v1/completions", **body)["choices"] == choices

        (frozen,) = wait_until(lambda: standbys(process))
        frozen.send_signal(signal.SIGSTOP)
        process.popen.terminate()
        assert process.popen.wait(30) == 0
        assert is_gone(frozen)
