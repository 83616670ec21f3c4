"""What would go wrong only on several GPUs, shown by real shards on a CPU over gloo."""

import re
from contextlib import ExitStack

import grpc
import pytest
from torch.distributed.launcher import LaunchConfig

from driving import random_prompts
from matching import Reference, assert_greedy_match
from outrider_proto import generate_pb2 as pb
from outrider_shard.server.main import _TCP_DRAIN_SECONDS
from servers import ROOT, Process, free_port, wait_until
from shard_group import ShardGroup, Stream, shard_group

# A CPU's `set_device` does nothing, but is called wherever CUDA's would be.
NOTING_DEVICES = """
import threading, torch
from outrider_kernels.transfer import DeviceEvent
from outrider_shard.server.service import ShardService

own = threading.local()
torch.cpu.set_device = lambda device: setattr(own, "device", device)

def noting(function):
    def noted(*arguments):
        print(f"{function.__qualname__} on {getattr(own, 'device', None)}.", flush=True)
        return function(*arguments)
    return noted

for name in ("__init__", "Info", "Warmup", "PutMedia", "SetAdapters", "Profile", "_launch"):
    setattr(ShardService, name, noting(getattr(ShardService, name)))
DeviceEvent.wait = noting(DeviceEvent.wait)
"""

# NCCL's watchdog ends a process whose send is pending for its group's timeout. gloo has none.
NOTING_TIMEOUTS = """
import torch, torch.distributed as dist

def isend(tensor, target, group=None, start=dist.isend):
    timeout = (group or dist.group.WORLD)._get_backend(torch.device("cpu")).options._timeout
    print(f"{tensor.dtype} may wait {timeout.days} days", flush=True)
    return start(tensor, target, group)

dist.isend = isend
"""

SLOW_LAST_STAGE = """
import os, pathlib, time
if os.environ.get("RANK") == "1":
    from outrider_shard.runner.pipeline_parallel import Pipeline

    def send(self, stamp, intermediate):
        time.sleep(3 * (pathlib.Path(__file__).parent / "slow").exists())

    Pipeline.send = send
"""


@pytest.fixture
def run_first(tmp_path, monkeypatch):
    """Has each Python process that starts from now on run this code first."""

    def run_first(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    return run_first


def opening_step(epoch):
    step = pb.Step(epoch=epoch, prefill={"rows": [0], "token_counts": [2]})
    step.new_rows.add(token_ids=[5, 6], prompt_tokens=2)
    return step


@pytest.mark.slow
def test_every_thread_that_serves_has_the_shards_device(checkpoint, run_first):
    run_first(NOTING_DEVICES)
    with shard_group(checkpoint("tiny-llama"), 1) as group:
        with group.driver() as driver:
            driver.generate(random_prompts([5]), 3)
        (stub,) = group.stubs
        calls = (stub.PutMedia, stub.SetAdapters, stub.Profile)
        for call, request in zip(calls, (pb.Media, pb.Adapters, pb.ProfileRequest), strict=True):
            with pytest.raises(grpc.RpcError):  # this shard has none of them
                call(request())
        noted = set(
            re.findall(r"((?:ShardService|DeviceEvent)\.\w+) on (\w+)\.", group.processes[0].log)
        )
    assert {device for _, device in noted} == {"cpu"}
    assert len(noted) == 8


@pytest.mark.slow
def test_a_send_may_be_pending_for_as_long_as_the_router_is_away(checkpoint, run_first):
    folder = checkpoint("tiny-llama")
    run_first(NOTING_TIMEOUTS)
    with shard_group(folder, 2, "--pipeline-parallel-size", 2) as group:
        group.warm_up(128)
        stream, first = Stream(group.stubs[0]), group.next_epoch()
        for epoch in range(first, first + 12):  # more than a stage keeps in flight
            stream.send(opening_step(epoch))
        wait_until(lambda: group.next_epoch() == first + 12)
        stream.close()
        with group.driver() as driver:
            outputs = driver.generate(random_prompts([20, 40]), 6)
        sends = set(re.findall(r"torch.(\w+) may wait (\d+) days", group.processes[0].log))
    assert sends == {("int64", "365"), ("float32", "365")}  # headers, and hidden states
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.slow
def test_under_torchrun_a_stage_stays_to_drain_while_another_is_busy(
    checkpoint, run_first, tmp_path
):
    folder, port = checkpoint("tiny-llama"), free_port()
    run_first(SLOW_LAST_STAGE)
    addresses = [f"127.0.0.{n}:{port}" for n in (1, 2)]
    job = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    shard = ("-m", "outrider_shard", folder, "--dtype", "float32", "--pipeline-parallel-size", 2)
    with ExitStack() as stack:
        hosts, channels = [], []
        for rank, address in enumerate(addresses):
            arguments = (*job, "--node-rank", rank, *shard, "--listen", address)
            env = {"CUDA_VISIBLE_DEVICES": ""}
            hosts.append(stack.enter_context(Process("torch.distributed.run", *arguments, env=env)))
            options = [("grpc.max_reconnect_backoff_ms", 200)]
            channels.append(stack.enter_context(grpc.insecure_channel(address, options)))

        def stop_at_the_second_step(step):
            if step.id == 1:
                (tmp_path / "slow").touch()
                for host in hosts:
                    host.popen.terminate()
            return step

        with ShardGroup(hosts, channels).driver(tamper=stop_at_the_second_step) as driver:
            outputs = driver.generate(random_prompts([20]), 4)
        for host in hosts:
            host.popen.wait(60)
            assert "stopping once idle" in host.log
            assert "forcefully" not in host.log
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.skipif(not hasattr(LaunchConfig, "shutdown_timeout"), reason="this torch has none")
@pytest.mark.parametrize(("name", "places"), [("Dockerfile", 2), ("docs/scaling.md", 1)])
def test_torchrun_is_told_to_wait_for_the_drain(monkeypatch, name, places):
    settings = re.findall(r"(TORCH_ELASTIC\w+)=(\d+)", (ROOT / name).read_text())
    assert len(settings) == places
    for variable, value in settings:
        monkeypatch.setenv(variable, value)
        assert LaunchConfig(1, 1, 1).shutdown_timeout > _TCP_DRAIN_SECONDS
