"""Stored responses over HTTP: continuing, reading and deleting them, in one process or several."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import openai
import pytest
from openai.types.responses import ResponseItemList

from outrider_router.response_store.database import FILE_NAME
from responses_api import PATH, create, last_prompt, refusal, sdk, stream
from servers import Process, wait_until

EOS = "<|end|>"
LAMP = {"type": "function", "name": "set_lamp"}
CALL = '<tool_call>\n{"name": "set_lamp", "arguments": {"on": true}}\n</tool_call>'


def test_a_continued_response_has_the_prompt_of_the_whole_conversation(tool_router):
    tool_router.force(f"<think>Dark.</think>{CALL}{EOS}")
    first = stream(tool_router, instructions="Old.", input="Hello", tools=[LAMP])[-1]["response"]
    call_id = first["output"][-1]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "lit"}
    hello = {"role": "user", "content": "Hello"}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    prompts = []
    for history in (
        {"previous_response_id": first["id"], "input": [result]},
        {"input": [hello, *first["output"], result]},
        {"input": [hello, *references, result]},
    ):
        create(tool_router, instructions="New.", tools=[LAMP], **history)
        prompts.append(last_prompt(tool_router))
    assert prompts[0] == prompts[1] == prompts[2]
    assert all(text in prompts[0] for text in ("New.", "Hello", call_id, "lit"))
    assert "Old." not in prompts[0]


def test_the_sdk_retrieves_pages_and_deletes(router):
    router.force(f" north{EOS}")
    client = sdk(router).responses
    first = client.create(
        model="m", input=[{"role": "user", "content": c, "id": "x"} for c in "ab"]
    )
    second = client.create(model="m", input="c", previous_response_id=first.id)
    assert client.retrieve(second.id) == second
    client.delete(first.id)
    for order, texts in [("asc", ["a", "b", " north", "c"]), ("desc", ["c", " north", "b", "a"])]:
        page = client.input_items.list(second.id, limit=3, order=order)
        assert (len(page.data), page.has_more) == (3, True)
        assert [item.content[0].text for item in page] == texts
    for method in (client.retrieve, client.delete, client.input_items.list):
        with pytest.raises(openai.NotFoundError, match=first.id):
            method(first.id)
    for query, status in [("limit=101", 400), ("order=up", 400), ("after=y", 404)]:
        assert router.get(f"{PATH}/{second.id}/input_items?{query}").status_code == status
    assert router.get(f"{PATH}/{second.id}?stream=true").status_code == 400
    assert refusal(router, 404, input=[{"id": "x"}])  # a client's own id is guessable


def test_every_kind_of_item_is_listed_in_the_sdks_form(tool_router):
    tool_router.force(EOS)
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [LAMP]},
        {"role": "developer", "content": "a"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}], "content": None},
        {"role": "assistant", "content": "c", "phase": "commentary"},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "d"},
        {"type": "function_call_output", "name": "f", "output": "e"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": [{"text": "f"}] * 2},
    ]
    response_id = create(tool_router, input=items)["id"]
    listed = tool_router.get(f"{PATH}/{response_id}/input_items?order=asc").json()
    kinds = [item.type for item in ResponseItemList.model_validate(listed, strict=True).data]
    assert kinds == [item.get("type", "message") for item in items]


def test_what_is_not_stored_is_not_found(router):
    router.force(f" north{EOS}")
    response = create(router, input="Hello", store=False)
    assert router.get(f"{PATH}/{response['id']}").status_code == 404
    assert refusal(router, 404, input=[{"id": response["output"][0]["id"]}])
    error = refusal(router, 404, input="a", previous_response_id=response["id"], stream=True)
    assert (error["param"], error["code"]) == (
        "previous_response_id",
        "previous_response_not_found",
    )


def test_history_that_is_deleted_while_its_next_turn_runs_is_kept(router):
    router.force(f" north{EOS}")
    first, steps = create(router, input="Salt")["id"], len(router.shard.steps)
    router.shard.gate.clear()
    with ThreadPoolExecutor(1) as threads:
        try:
            running = threads.submit(create, router, input="pepper", previous_response_id=first)
            wait_until(lambda: len(router.shard.steps) > steps)
            assert router.delete(f"{PATH}/{first}").json()["deleted"]
        finally:
            router.shard.gate.set()
    create(router, input="boat", previous_response_id=running.result()["id"])
    assert all(word in last_prompt(router) for word in ("Salt", "pepper", "boat"))


def test_a_salt_keeps_prefixes_apart_and_passes_to_the_next_turn(router):
    router.force(EOS)

    def cached(**body):
        return create(router, **body)["usage"]["input_tokens_details"]["cached_tokens"] > 0

    text = "A private boat. " * 10
    first = create(router, input=text, cache_salt="one")["id"]
    assert cached(input="more", previous_response_id=first)
    assert not cached(input=text, cache_salt="two")
    assert not cached(input=text)


@pytest.mark.slow
def test_http_workers_share_one_store_in_memory(start_router):
    with start_router("byte_level", "--http-workers", 2, "--api-key", "key") as router:
        router.force(f" north{EOS}")
        workers, key = router.process.children(), {"authorization": "Bearer key"}
        workers = [one for one in workers if "outrider_router" in one.cmdline()]
        previous = None
        for number, stopped in enumerate(workers * 2):
            stopped.suspend()  # so that the other one answers
            try:
                body = {"input": f"#{number}", "previous_response_id": previous}
                response = httpx.post(f"{router.base_url}{PATH}", json=body, headers=key)
                previous = response.json()["id"]
            finally:
                stopped.resume()
        assert all(f"#{number}" in last_prompt(router) for number in range(4))
        for method in ("GET", "DELETE"):
            assert router.request(method, f"{PATH}/{previous}").status_code == 401
            assert router.request(method, f"{PATH}/{previous}", headers=key).status_code == 200
        assert "Traceback" not in router.process.log


@pytest.mark.slow
def test_a_state_dir_outlasts_a_kill_and_a_response_that_cannot_be_stored_fails(
    start_router, tmp_path
):
    flags = ("--state-dir", tmp_path, "--responses-max-bytes", 5000)
    with start_router("byte_level", *flags) as router:
        router.force(f" north{EOS}")
        first = stream(router, input="Salt")[-1]["response"]
        router.process.popen.kill()
    with start_router("byte_level", *flags) as router:
        router.force(f" north{EOS}")
        assert "5000 bytes" in refusal(router, input="north " * 1000)["message"]
        assert router.get(f"{PATH}/{first['id']}").json() == first
        create(router, input="boat", previous_response_id=first["id"])
        assert "Salt" in last_prompt(router)
        with closing(sqlite3.connect(tmp_path / FILE_NAME)) as damaging:
            damaging.execute("DROP TABLE items")
        assert "store of responses" in refusal(router, 500, input="boat")["message"]
        assert stream(router, input="boat")[-1]["type"] == "response.failed"
        assert create(router, input="boat", store=False)["status"] == "completed"


@pytest.mark.slow
def test_a_bad_state_dir_stops_the_start_with_one_line(tmp_path):
    (tmp_path / FILE_NAME).write_text("notes" * 99)
    arguments = (tmp_path, "--port", 0, "--socket", tmp_path / "socket", "--state-dir", tmp_path)
    with Process("outrider_router", *arguments) as process:
        assert process.popen.wait(120) == 1
        assert "--state-dir: cannot use" in process.log
        assert "Traceback" not in process.log
