"""How a router process learns of signals, and tells others that it lives and is ready."""

import asyncio
import json
import logging
import shlex
import signal
from collections.abc import Callable
from typing import Any

from outrider_proto import generate_pb2 as pb
from outrider_router.api.model_tasks import Task, model_tasks
from outrider_router.server.listener import Listener
from outrider_runtime.config import OutriderConfig
from outrider_runtime.supervision.heartbeat import BEAT_SECONDS, Beat, Heartbeat

_JSON_EXAMPLES: dict[Task, tuple[str, object]] = {
    Task.GENERATE: (
        "/generate",
        {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}},
    ),
    Task.EMBED: ("/v1/embeddings", {"input": "Paris is in France."}),
    Task.SCORE: (
        "/v1/rerank",
        {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]},
    ),
    Task.CLASSIFY: ("/predict", {"inputs": "I loved Paris."}),
}

log = logging.getLogger(__name__)


def until_signalled() -> asyncio.Future[Any]:
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    return asyncio.create_task(signalled.wait())


async def beat(heartbeat: Heartbeat, is_ready: Callable[[], bool]) -> None:
    """From the event loop, so that the launcher learns if that hangs."""
    while True:
        heartbeat.send(Beat.PROGRESS if is_ready() else Beat.BUSY)
        await asyncio.sleep(BEAT_SECONDS)


def announce(listener: Listener, config: OutriderConfig, info: pb.InfoResponse) -> None:
    headline, url = f"Serving {config.model.model_id} at {listener.url}", listener.url
    if config.observability.json_output:  # at any LOG_LEVEL, as the text is
        log.handle(log.makeRecord(log.name, logging.INFO, "", 0, headline, (), None))
        return
    task = model_tasks(info)[0]
    verb = "Chat with" if task is Task.GENERATE else "Use"
    invitation = f"{verb} it at {url}/playground, or try:"
    if listener.path is not None:
        url = f"--unix-socket {shlex.quote(str(listener.path))} http://localhost"
        invitation = "Try:"
    key = ' -H "Authorization: Bearer $API_KEY"' if config.server.api_key else ""
    print(f"\n{headline}\n{invitation}\n\ncurl {url}{_example(task, key)}\n", flush=True)


def _example(task: Task, key_option: str) -> str:
    """A path, and curl's options for it."""
    if task is Task.TRANSCRIBE:
        return f"/v1/audio/transcriptions{key_option} -F file=@recording.mp3"
    path, body = _JSON_EXAMPLES[task]
    return f"{path} -H 'Content-Type: application/json'{key_option} -d '{json.dumps(body)}'"
