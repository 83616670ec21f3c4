"""Shards are killed again and again under 16 seeded streams: `make test-kills`."""

import random
import signal
import time

import pytest

from crashing import Streams, is_gone
from servers import launched, wait_until

KILLS = 20


@pytest.mark.parametrize("shard_count", [1, 2])
def test_every_stream_ends_with_the_text_of_an_undisturbed_run(checkpoint, shard_count):
    draw = random.Random(shard_count)
    flags = ("--dtype", "float32", "--num-shard", shard_count, "--max-batch-prefill-tokens", 64)
    with launched(checkpoint("tiny-llama"), *flags) as client:

        def hit(number):
            wait_until(lambda: len(client.process.components("shard")) == shard_count)
            shard = draw.choice(client.process.components("shard"))
            shard.send_signal(number)
            wait_until(lambda: is_gone(shard) and client.get("/health").status_code == 503)

        def wait_for_shards():
            wait_until(lambda: client.get("/health").status_code == 200, 300)

        with Streams(client, 150) as streams:
            for _ in range(KILLS):
                moment = draw.choice(["loading", "resuming", "decoding", "decoding"])
                if moment != "loading":
                    wait_for_shards()
                if moment == "decoding":
                    streams.wait_until_all_advance()
                time.sleep(draw.uniform(0, 0.1 if moment == "resuming" else 2))
                hit(signal.SIGKILL)
            wait_for_shards()
            streams.wait_until_all_advance()
            hit(signal.SIGSTOP)
        assert client.process.log.count("restarting the shards") == KILLS + 1
    print(f"\n{shard_count} shard(s): {streams.completed} streams, all as undisturbed")
