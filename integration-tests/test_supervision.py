"""The config's way to a child process, and a child's error's way back."""

import os
import sys
from dataclasses import replace
from itertools import chain
from pathlib import Path

import psutil
import pytest

import launcher
from outrider_router.__main__ import main as router_main
from outrider_router.server.args import RouterArgs
from outrider_runtime.config import LoRASource, OutriderConfig, from_json, to_json
from outrider_runtime.errors import StartupError
from outrider_runtime.sockets import Address
from outrider_runtime.supervision.child import ProcessSpec
from outrider_runtime.supervision.supervisor import RestartGroup, Supervisor
from outrider_shard.__main__ import main as shard_main

CONFIG = OutriderConfig.of(
    model_id="not UTF-8: \udcff",
    unix_socket=Path("/run/a\nb"),
    api_key="hunter2",
    shard_token="hunter2-hunter2-hunter2",
    shard_addresses=(Address("::1", 9),),
    lora_adapters=(LoRASource("a,b", "c=d"),),
    allow_image_network=("10.0.0.0/8",),
    cuda_graphs=(1, 2),
)
CHILD = """
import sys
from pathlib import Path
from outrider_router.server.args import RouterArgs
from outrider_runtime.config import to_json
from outrider_runtime.errors import StartupError
from outrider_runtime.supervision.supervised import run_supervised
from outrider_shard.errors import TooManyShardsError

def main(args):
    Path(__file__).with_name("got").write_text(to_json(args.config))
    if args.config.parallel.tensor_parallel_size > 2:
        raise StartupError("--draft-model: too few heads") from TooManyShardsError("so", 2)
    raise StartupError(f"it was sent {sys.stdin.readline()}")

run_supervised(main, RouterArgs)
"""


def test_a_config_survives_json_and_shows_no_secret():
    assert from_json(to_json(CONFIG), OutriderConfig) == CONFIG
    assert "hunter2" not in repr(CONFIG)


def test_no_command_has_a_hidden_flag():
    parameters = chain(launcher.main.params, router_main.params, shard_main.params)
    assert not [one.name for one in parameters if getattr(one, "hidden", False)]


def test_a_child_gets_its_config_on_a_pipe_and_its_error_comes_back_typed(tmp_path):
    (tmp_path / "child.py").write_text(CHILD)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    specs = [
        ProcessSpec("it", "child", RouterArgs(CONFIG.replacing(tensor_parallel_size=4)), env=env)
    ]
    causes = []

    def replan(cause):
        causes.append((cause.message, cause.max_shards))
        if cause.max_shards:
            specs[0] = replace(specs[0], args=RouterArgs(CONFIG))
        return bool(cause.max_shards)

    supervisor, before = Supervisor(0, replan=replan), psutil.Process().children()
    supervisor.start(RestartGroup("them", lambda _: specs, input_line="more"))
    (child,) = set(psutil.Process().children()) - set(before)
    assert "hunter2" not in str([child.cmdline(), child.environ()])
    with pytest.raises(StartupError, match="it was sent more"):
        supervisor.run()
    assert causes == [("--draft-model: too few heads", 2), ("it was sent more", None)]
    assert from_json((tmp_path / "got").read_text(), OutriderConfig) == CONFIG
