"""A real router in front of fake shards, which sleep for as long as a GPU would take."""

import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import click
import grpc
import psutil

from outrider_proto import generate_pb2 as pb
from outrider_proto.generate_pb2_grpc import ShardServicer, add_ShardServicer_to_server
from outrider_runtime import __version__
from outrider_runtime.sockets import SERVER_OPTIONS

VOCAB_SIZE = 30_001
_MAX_TOKENS = 1 << 17
_PROCESSES = multiprocessing.get_context("spawn")


class StepTime(NamedTuple):
    """A fake shard's cost model, in seconds."""

    per_pass: float
    per_row: float = 0
    per_prompt_token: float = 0


class FakeShard(ShardServicer):
    """Each row's token is always the same. Other processes may use its attributes."""

    def __init__(self, step_time: StepTime, vocab_size: int = VOCAB_SIZE) -> None:
        self.decoded_tokens = _PROCESSES.Value("q", 0, lock=False)
        self.running = _PROCESSES.Event()
        self._step_time = step_time
        self._vocab_size = vocab_size

    def serve(self, path: str) -> None:
        server = grpc.server(ThreadPoolExecutor(4), options=SERVER_OPTIONS)
        add_ShardServicer_to_server(self, server)
        server.add_insecure_port(f"unix:{path}")
        server.start()
        server.wait_for_termination()

    def Info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoResponse:
        group = pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL, page_tokens=16)
        return pb.InfoResponse(
            version=__version__,
            stage_count=1,
            world_size=1,
            vocab_size=self._vocab_size,
            max_positions=_MAX_TOKENS,
            cache_groups=[group],
        )

    def Warmup(self, request: pb.WarmupRequest, context: grpc.ServicerContext) -> pb.WarmupResponse:
        # Report a full batch's time, or the router would schedule several passes a step.
        seconds = self._step_time.per_pass + 256 * self._step_time.per_row
        costs = pb.StepCosts(pass_seconds=seconds, prefill_token_seconds=2.3e-5)
        return pb.WarmupResponse(page_counts=[1 << 17], max_prefill_tokens=8192, costs=costs)

    def Run(
        self, steps: Iterator[pb.Step], context: grpc.ServicerContext
    ) -> Iterator[pb.StepResult]:
        queued: SimpleQueue[tuple[pb.Step, float]] = SimpleQueue()

        def read() -> None:
            with suppress(grpc.RpcError):  # the router has gone
                for step in steps:
                    queued.put((step, time.monotonic()))

        threading.Thread(target=read, daemon=True).start()
        left: dict[int, int] = {}
        free_at = 0.0
        while True:
            step, arrived_at = queued.get()
            if not self.running.is_set():
                self.running.wait()
                free_at = time.monotonic()
            passes, rows, step_time = (
                1 + step.decode.extra_passes,
                len(step.decode.rows),
                self._step_time,
            )
            free_at = max(free_at, arrived_at) + passes * (
                step_time.per_pass + rows * step_time.per_row
            )
            free_at += sum(step.prefill.token_counts) * step_time.per_prompt_token
            left |= {new.row: len(new.token_ids) - new.cached_tokens for new in step.new_rows}
            for row, count in zip(step.prefill.rows, step.prefill.token_counts, strict=True):
                left[row] -= count
            counts = [int(left[row] == 0) for row in step.prefill.rows] + [passes] * rows
            result = pb.StepResult(epoch=step.epoch, id=step.id, token_counts=counts)
            result.token_ids.extend([1000] * sum(counts))
            result.logprobs.extend([-1.0] * sum(counts))
            time.sleep(max(free_at - time.monotonic(), 0))
            self.decoded_tokens.value += passes * rows
            yield result


@contextmanager
def router_for(
    shards: Sequence[FakeShard], folder: Path, *flags: str
) -> Iterator[tuple[psutil.Process, str]]:
    """Each shard is a replica. Gives the router's process and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-P", "-m", "outrider_router", str(folder), *flags]
    command += [f"--port={port}", f"--num-replicas={len(shards)}"]
    with ExitStack() as stack:
        private = stack.enter_context(tempfile.TemporaryDirectory())
        for number, shard in enumerate(shards):
            process = _PROCESSES.Process(target=shard.serve, args=[f"{private}/{number}"])
            process.start()
            stack.callback(process.kill)
            command.append(f"--socket={private}/{number}")
        quiet = os.environ | {"LOG_LEVEL": "error"}
        router = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=quiet))
        stack.callback(router.kill)
        assert router.stdout is not None
        if not any(line.startswith(b"Serving") for line in router.stdout):
            raise click.ClickException("the router did not start")
        yield psutil.Process(router.pid), f"http://127.0.0.1:{port}"
