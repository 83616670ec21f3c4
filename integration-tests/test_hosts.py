"""Shards on TCP: who may call them, and what stops start-up."""

from contextlib import ExitStack

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

from certificates import signed, tls_flags
from checkpoints import copy_with
from outrider_proto import generate_pb2 as pb
from outrider_proto.generate_pb2_grpc import ShardStub
from outrider_router.shard_client.compatibility import check_ranks
from outrider_runtime import __version__
from outrider_runtime.errors import StartupError
from outrider_shard.device.selection import claim_device
from servers import Client, Process, free_port, launched, wait_until

TOKEN = {"SHARD_TOKEN": "north and south and east"}


def shard_at(address, folder, *flags, env=TOKEN):
    return Process("outrider_shard", folder, "--listen", address, *flags, env=env)


def last_words(process):
    with process:
        assert process.popen.wait(120) == 1
        assert "Traceback" not in process.log
        return process.log.splitlines()[-1]


def router_of(folder, addresses, *flags, env=TOKEN):
    flags = ("--model-id", folder, "--port", 0, "--shard-addresses", addresses, *flags)
    return Process("launcher", *flags, env=env)


def codes_for(channel, metadata=()):
    """Of every kind of call."""
    stub, options = ShardStub(channel), {"metadata": metadata, "timeout": 30}
    calls = (
        lambda: stub.Info(pb.InfoRequest(), **options),
        lambda: next(stub.Run(iter([pb.Step()]), **options)),
        lambda: health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), **options
        ),
    )
    codes = set()
    for call in calls:
        try:
            codes.add(call() and grpc.StatusCode.OK)
        except grpc.RpcError as error:
            codes.add(error.code())
    return codes


@pytest.mark.slow
def test_a_client_without_the_token_cannot_reach_a_shard(checkpoint):
    folder, address = checkpoint("tiny-llama"), f"127.0.0.1:{free_port()}"
    with shard_at(address, folder), grpc.insecure_channel(address) as channel:
        with launched(folder, "--shard-addresses", address, env=TOKEN) as client:
            client.ok("/v1/completions", prompt="A", max_tokens=2)
            assert TOKEN["SHARD_TOKEN"] not in str([c.cmdline() for c in client.process.children()])
        for metadata in ((), [("authorization", "Bearer north and south and west")]):
            assert codes_for(channel, metadata) == {grpc.StatusCode.UNAUTHENTICATED}
        assert last_words(router_of(folder, address, env={})) == (
            f"Error: rank 0 at {address} refuses the router: its --shard-token is missing or wrong"
        )


@pytest.mark.slow
def test_nor_can_one_without_a_certificate_of_its_authority(checkpoint, tmp_path):
    folder, address = checkpoint("tiny-llama"), f"127.0.0.1:{free_port()}"
    authority, strangers = signed(tmp_path, "authority"), signed(tmp_path, "strangers")
    shards, routers = (tls_flags(signed(tmp_path, n, authority), authority) for n in "sr")
    with shard_at(address, folder, *shards, env={}):
        with launched(folder, "--shard-addresses", address, *routers) as client:
            client.ok("/v1/completions", prompt="A", max_tokens=2)
        cert, key = (path.read_bytes() for path in signed(tmp_path, "stranger", strangers))
        trusting = authority[0].read_bytes()
        for channel in (
            grpc.insecure_channel(address),
            grpc.secure_channel(address, grpc.ssl_channel_credentials(trusting)),
            grpc.secure_channel(address, grpc.ssl_channel_credentials(trusting, key, cert)),
        ):
            with channel:
                assert codes_for(channel) == {grpc.StatusCode.UNAVAILABLE}


@pytest.mark.parametrize(
    ("host", "env", "cause"),
    [
        ("0.0.0.0", {}, "other hosts could reach"),
        ("[::]", {}, "other hosts could reach"),
        ("127.0.0.1", {"SHARD_TOKEN": "short"}, "16 or more"),
        ("127.0.0.1", {"SHARD_TLS_CA": __file__}, "give --shard-tls-cert"),
        ("127.0.0.1", {f"SHARD_TLS_{n}": __file__ for n in ("CA", "KEY", "CERT")}, "PEM files"),
        ("127.0.0.1", {"WORLD_SIZE": "3", "PIPELINE_PARALLEL_SIZE": "2"}, "cannot form 2 stages"),
    ],
)
def test_a_shard_refuses_to_start(checkpoint, host, env, cause):
    assert cause in last_words(shard_at(f"{host}:{free_port()}", checkpoint("tiny-llama"), env=env))


def test_an_unreachable_shard_is_named(checkpoint):
    address = f"127.0.0.1:{free_port()}"
    found = last_words(router_of(checkpoint("tiny-llama"), address, "--connect-timeout", 1))
    assert f"(--connect-timeout), rank 0 at {address} cannot be reached" in found


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (
            {"rank": 1, "version": "0.0.1"},
            f"rank 1 at b has version 0.0.1, and the router {__version__}",
        ),
        ({"rank": 1, "dtype": "float16"}, "rank 1 at b has another dtype than rank 0"),
        ({"rank": 1, "draft_tokens": 3}, "rank 1 at b has another draft_tokens than rank 0"),
        ({"rank": 1, "world_size": 4}, "rank 1 at b is one of 4, and the router has 2"),
        ({"rank": 0}, "rank 0 at b is the second of that rank"),
    ],
)
def test_so_is_a_rank_that_does_not_fit(second, cause):
    first = {"world_size": 2, "version": __version__}
    infos = [pb.InfoResponse(**first), pb.InfoResponse(**first | second)]
    with pytest.raises(StartupError, match=cause):
        check_ranks(infos, "ab", "")


def test_and_one_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(StartupError, match="rank 2 has no GPU: 4 shards need as many"):
        claim_device(0, local_world_size=4)


@pytest.mark.slow
def test_replicas_on_tcp_stop_when_told_and_one_with_another_model_stays_out(checkpoint):
    folder, addresses = checkpoint("tiny-llama"), [f"127.0.0.1:{free_port()}" for _ in range(2)]
    flags = ("--num-replicas", 2, "--shard-addresses", ",".join(addresses))
    with ExitStack() as stack:
        first, _ = (stack.enter_context(shard_at(one, folder)) for one in addresses)
        process = stack.enter_context(launched(folder, *flags, env=TOKEN)).process
        first.popen.terminate()
        assert first.popen.wait(30) == 0
        stack.enter_context(shard_at(addresses[0], folder, "--dtype", "bfloat16"))
        wait_until(lambda: "another dtype, and get no requests" in process.log)
        process.components("router")[0].kill()
        wait_until(lambda: process.log.count("Serving") == 2)
        client = stack.enter_context(Client(process))
        assert client.get("/info").json()["dtype"] == "float32"
        ready = [client.metrics()[f'outrider_replica_ready{{replica="{n}"}}'] for n in range(2)]
        assert ready == [0, 1]


@pytest.mark.slow
def test_real_ranks_that_disagree(checkpoint, tmp_path):
    folder = checkpoint("tiny-llama")
    other = copy_with(folder, tmp_path / "other", rms_norm_eps=0.1)
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]

    def rank(number, model, meeting, *flags):
        place = ("--rank", number, "--world-size", 2, "--local-rank", 0)
        return shard_at(addresses[number], model, *place, "--rendezvous", meeting, *flags)

    meeting = f"file://{tmp_path}/first"
    with rank(0, folder, meeting) as first, rank(1, other, meeting) as second:
        found = last_words(router_of(folder, ",".join(addresses)))
        assert found == f"Error: rank 1 at {addresses[1]} has another checkpoint than rank 0"
        second.popen.kill()
        assert first.popen.wait(60) == 1
        assert "another rank has gone" in first.log
    with rank(0, folder, meeting := f"file://{tmp_path}/second"):
        found = last_words(rank(1, folder, meeting, "--speculate", 2))
    assert found == "Error: rank 1 has 2 for --speculate, and rank 0 has no value"
