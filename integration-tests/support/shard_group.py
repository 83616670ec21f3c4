"""Real shard processes, driven over gRPC without a router."""

import tempfile
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

import grpc

from driving import Driver, needs_of
from outrider_proto import generate_pb2 as pb
from outrider_proto.generate_pb2_grpc import ShardStub
from servers import Process


class Stream:
    def __init__(self, stub):
        self._steps = SimpleQueue()
        self.results = stub.Run(iter(self._steps.get, None), timeout=300)

    def send(self, step):
        self._steps.put(step)

    def close(self):
        self._steps.put(None)
        self.results.cancel()


class ShardGroup:
    def __init__(self, processes, channels):
        self.processes = processes
        self.channels = channels
        self.stubs = [ShardStub(channel) for channel in channels]
        self.grammar_vocabulary = None

    def next_epoch(self):
        """As a new router finds it."""
        return max(stub.Info(pb.InfoRequest()).epoch for stub in self.stubs) + 1

    def warm_up(self, page_count):
        request = pb.WarmupRequest(
            max_rows=16,
            max_total_tokens=1024,
            max_cache_tokens=16 * page_count,
            image_cache_tokens=1024,
            grammar_vocabulary=self.grammar_vocabulary,
        )
        calls = [s.Warmup.future(request, wait_for_ready=True, timeout=300) for s in self.stubs]
        (counts,) = {tuple(call.result().page_counts) for call in calls}
        (self.host_page_counts,) = {tuple(call.result().host_page_counts) for call in calls}
        assert counts[0] == page_count
        return counts

    @contextmanager
    def driver(self, page_count=128, tamper=lambda step: step, **options):
        """Like a new router: new streams, a later epoch and an empty tree."""
        counts = self.warm_up(page_count)
        options |= needs_of(info := self.stubs[0].Info(pb.InfoRequest()), counts)
        stage_size = len(self.stubs) // info.stage_count
        streams = [Stream(stub) for stub in self.stubs]

        def launch(step):
            step = tamper(step)
            for stream in streams:
                stream.send(step)
            return lambda: [next(stream.results) for stream in streams][-stage_size]

        def put_media(image):
            return min(stub.PutMedia(image).cost for stub in self.stubs[:stage_size])

        options |= {"put_media": put_media, "image_cache_tokens": 1024}
        options["host_page_counts"] = self.host_page_counts
        try:
            yield Driver(launch, page_count, epoch=self.next_epoch(), **options)
        finally:
            for stream in streams:
                stream.close()


@contextmanager
def shard_group(folder, size, *more_flags):
    with ExitStack() as stack:
        private = stack.enter_context(tempfile.TemporaryDirectory())
        flags = ("--dtype", "float32", "--world-size", size, "--rendezvous", f"file://{private}/r")
        processes, channels = [], []
        for rank in range(size):
            arguments = (
                folder,
                "--socket",
                f"{private}/{rank}",
                "--rank",
                rank,
                *flags,
                *more_flags,
            )
            process = Process("outrider_shard", *arguments, env={"CUDA_VISIBLE_DEVICES": ""})
            processes.append(stack.enter_context(process))
            options = [("grpc.max_reconnect_backoff_ms", 200)]
            channel = grpc.insecure_channel(f"unix:{private}/{rank}", options)
            channels.append(stack.enter_context(channel))
        yield ShardGroup(processes, channels)
