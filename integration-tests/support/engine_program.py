"""A program that uses the engine as a library: FOLDER SOCKET. It prints what it saw, as JSON."""

import asyncio
import json
import sys
from pathlib import Path

from outrider_proto import generate_pb2 as pb
from outrider_router.engine.async_engine import AsyncEngine
from outrider_router.engine.client import ModelLocation
from outrider_router.errors import UnavailableError
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.shard_client.discovery import find_shards
from outrider_runtime.config import OutriderConfig

PROMPT = [5, 6, 7, 8]


def request(new_tokens):
    return GenerateRequest([PROMPT], pb.Sampling(), max_new_tokens=new_tokens, ignore_eos=True)


async def running_requests(engine):
    lines = (await engine.client.exposition(True)).decode().splitlines()
    return next(float(x.split()[1]) for x in lines if x.startswith("tgi_batch_current_size"))


async def refusal(work):
    try:
        while True:
            await work()
    except UnavailableError as error:
        return str(error)


async def main(folder, socket):
    config = OutriderConfig.of(max_total_tokens=256, max_batch_total_tokens=1024, max_batch_size=4)
    shards = find_shards(config, [socket])
    engine = await AsyncEngine.from_config(config, ModelLocation(Path(folder), "tiny"), shards)
    (completion,) = (await engine.complete(request(6))).outputs
    seen = {"token_ids": [token.id for token in completion.tokens]}

    async with engine.generate(request(250)) as output:
        await output.output_queue.take()
        seen["running"] = [await running_requests(engine)]
    seen["running"].append(await running_requests(engine))

    async with engine.generate(request(250)) as output:
        await engine.shutdown()
        seen["errors"] = [await refusal(output.output_queue.take)]
    seen["errors"].append(await refusal(lambda: engine.complete(request(1))))
    await asyncio.sleep(0.1)  # gRPC's own tasks end a few turns after their calls
    seen["tasks"] = [str(task) for task in asyncio.all_tasks() - {asyncio.current_task()}]
    print(json.dumps(seen | {"modules": [n for n, module in sys.modules.items() if module]}))


if __name__ == "__main__":
    # The engine has not imported it. transformers' tokenizer registry would, wherever it is
    # installed, so from here on it is not.
    assert sys.modules.setdefault("torch", None) is None
    asyncio.run(main(*sys.argv[1:]))
