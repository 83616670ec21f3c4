"""The messages between an API worker and the engine core, over a real socket pair."""

import asyncio
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import pytest

from outrider_proto import generate_pb2 as pb
from outrider_router import errors
from outrider_router.engine.client import ModelLocation
from outrider_router.engine.ipc import messages
from outrider_router.engine.ipc.channel import Channel
from outrider_router.inputs.validation import EngineRequest, TokenizedPrompt
from outrider_router.kv_cache.radix_tree import pack
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.scheduler.request import MediaItem, MediaSpan

EVERY_MESSAGE = messages.ToCore | messages.CoreCall | messages.ToWorker


@asynccontextmanager
async def connected(on_call=None):
    """A channel, the queue of what its other end receives, and that end's task."""
    received = asyncio.Queue()
    near, far = (
        Channel(end, EVERY_MESSAGE, received.put_nowait, on_call) for end in socket.socketpair()
    )
    tasks = [asyncio.create_task(channel.run()) for channel in (near, far)]
    async with asyncio.timeout(60):
        yield near, received, tasks[1]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


def delivered(*sent):
    async def main():
        async with connected() as (channel, received, _):
            for message in sent:
                channel.send(message)
            return [await received.get() for _ in sent]

    return asyncio.run(main())


def test_messages_arrive_equal_and_in_order():
    extras = (pb.RowExtras(prompt_position=1, prompt_logprobs=[-1.5]),)
    sent = [
        messages.ModelFound(ModelLocation(Path("/models/caf\udce9"), "name")),
        messages.ChoiceOutput(3, EngineCoreOutput(cached_tokens=0)),
        messages.ChoiceOutput(3, EngineCoreOutput([7, 8], [-0.1, float("-inf")], extras, 4, 1)),
        messages.ChoiceOutput(3, EngineCoreOutput(error="broken", is_invalid_request=True)),
        messages.FinishRequest(3),
    ]
    assert delivered(*sent) == sent


def test_a_request_arrives_with_its_sampling_and_its_images():
    image = MediaItem(1, b"d" * 32, 2, b"file")
    samplings = [pb.Sampling(seed=2**64 - 1)]
    prompt = TokenizedPrompt(pack([1, 2, 3]), [MediaSpan(image, 1, 3)], 9, samplings)
    request = EngineRequest([prompt], frozenset({2}), b"scope", -5, True, "lora", (1, 2**47))
    ((_, got),) = map(msgspec.structs.astuple, delivered(messages.AddRequest(0, request)))
    (span,) = got.prompts[0].media
    assert (vars(span.item), span.start, span.end) == (vars(image), 1, 3)
    got.prompts[0].media = prompt.media  # they are compared by identity
    assert got == request


@pytest.mark.parametrize(
    ("raised", "kind", "text"),
    [
        (errors.NotFoundError("no such adapter"), errors.NotFoundError, "no such adapter"),
        (KeyError("a user's text"), errors.UnavailableError, "KeyError"),
    ],
)
def test_a_call_fails_with_the_other_ends_error_and_the_next_is_served(raised, kind, text):
    async def on_call(call):
        if call.seconds == 1:
            raise raised
        return ["trace"]

    async def main():
        async with connected(on_call) as (channel, _, _):
            with pytest.raises(kind, match=f"^{text}$"):
                await channel.call(messages.Profile(1), list[str])
            return await channel.call(messages.Profile(2), list[str])

    assert asyncio.run(main()) == ["trace"]


def test_calls_fail_once_the_other_end_has_gone():
    async def main():
        async def on_call(call):
            far_task.cancel()
            await asyncio.Future()

        async with connected(on_call) as (channel, _, far_task):
            for _ in ("in flight", "afterwards"):
                with pytest.raises(errors.UnavailableError, match="shutting down"):
                    await channel.call(messages.Profile(1), list[str])

    asyncio.run(main())
