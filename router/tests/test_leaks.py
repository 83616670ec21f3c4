"""Requests are freed as they end, whichever way, with the garbage collector off."""

import os
import signal

import pytest

from collector import Collector
from pictures import file_of, markdown, picture, user
from servers import open_request, wait_until

CENSUS = """
import gc, signal, sys
KINDS = ("RequestOutput", "CompletionOutput", "OutputQueue", "GenerateRequest", "EngineRequest")
KINDS += ("Request", "RunningRequest", "SchedulerOutput", "EventStream")
KINDS += ("Image", "MediaItem", "MediaSpan", "MultimodalPrompt", "PngImageFile")
def census(*_):
    ours = [o for o in gc.get_objects() if "outrider" in str(type(o).__module__)]
    pictures = [o for o in gc.get_objects() if isinstance(o, sys.modules["PIL.Image"].Image)]
    ours += [one for one in pictures if one.mode == "RGB"]  # Pillow keeps a palette of its own
    alive = [type(o).__name__ for o in ours if "_ProbeSink" not in repr(getattr(o, "sink", ""))]
    print("alive:", sorted(name for name in alive if name in KINDS), flush=True)
signal.signal(signal.SIGUSR1, census)
gc.disable()
"""


@pytest.mark.slow
def test_nothing_of_a_request_outlives_it(start_vision_router, tmp_path):
    def alive():
        count = router.process.log.count("alive:")
        router.process.popen.send_signal(signal.SIGUSR1)
        wait_until(lambda: router.get("/health") and router.process.log.count("alive:") > count)
        return router.process.log.rpartition("alive: ")[2].splitlines()[0]

    (tmp_path / "sitecustomize.py").write_text(CENSUS)
    with Collector() as collector:
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        env = {"PYTHONPATH": path, "OTLP_ENDPOINT": collector.grpc_url}
        with start_vision_router("--max-concurrent-requests", 2, env=env) as router:
            router.force(" north")
            chat = {"messages": [{"role": "user", "content": "A"}], "max_tokens": 2}
            bodies = [
                ("/generate", {"inputs": "A", "parameters": {"max_new_tokens": 2}}),
                ("/generate", {"inputs": ""}),
                ("/generate_stream", {"inputs": "A", "parameters": {"max_new_tokens": 9999}}),
                ("/v1/chat/completions", chat),
                ("/v1/chat/completions", chat | {"stream": True}),
                ("/vertex", {"instances": [chat, {"inputs": ""}]}),
                ("/v1/chat/completions", chat | {"messages": [user(picture(40, 30), "A")]}),
                ("/v1/chat/completions", chat | {"messages": [user(picture(9, 9), b"broken")]}),
                ("/generate", {"inputs": markdown(file_of(picture(99, 99))[:-200])}),
            ]

            def send_all():
                return {router.post(path, json=body).status_code for path, body in bodies}

            assert send_all() == {200, 400, 422}
            router.shard.hold_at(len(router.shard.steps) + 9)
            with (
                open_request(router, "/generate", inputs="A"),
                open_request(router, "/generate_stream", inputs="A"),
            ):
                wait_until(lambda: send_all() == {429} if not router.shard.gate.is_set() else 0)
                assert "OutputQueue" in alive()
            router.shard.before_step = lambda step: setattr(router.shard, "fail_next", True)
            router.shard.gate.set()
            wait_until(lambda: 424 in send_all())
            for _ in range(20):  # a thread lets go of its last work a little later
                if (found := alive()) == "[]":
                    break
            assert found == "[]"
