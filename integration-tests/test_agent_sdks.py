"""The real SDKs run a tool loop on granite-4.0-350m, whose second call needs the first's result.

They get the server's address and nothing else. The root conftest.py turns their telemetry off.
"""

import asyncio
import json
import re
import subprocess
import sys
from functools import partial

import agents
import anthropic
import openai
import pydantic_ai
import pytest

from chat_apis import APIS
from coding_agents import AGENTS, UNCACHED_TOKENS
from recording_proxy import recording_proxy
from servers import ROOT

pytestmark = pytest.mark.slow

QUESTION = "Read the file start.txt, and do what it says."


def read_file(path: str) -> str:
    """Read a file."""
    return {"start.txt": "Now read the file code.txt.", "code.txt": "The code is 17."}[path]


FUNCTION = {
    "name": "read_file",
    "description": read_file.__doc__,
    "parameters": agents.function_tool(read_file).params_json_schema,
}


def openai_chat(stream):
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    messages = [{"role": "user", "content": QUESTION}]
    request = {"model": "local", "messages": messages, "tools": tools}
    with openai.OpenAI() as client:
        for _ in range(3):
            if stream:
                with client.chat.completions.stream(**request) as events:
                    message = events.get_final_completion().choices[0].message
            else:
                message = client.chat.completions.create(**request).choices[0].message
            messages.append(message)
            for call in message.tool_calls or ():
                result = read_file(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def openai_responses(stream):
    """The server keeps the conversation."""
    tools = [{"type": "function", **FUNCTION}]
    request = {"model": "local", "input": QUESTION, "tools": tools}
    with openai.OpenAI() as client:
        for _ in range(3):
            if stream:
                with client.responses.stream(**request) as events:
                    response = events.get_final_response()
            else:
                response = client.responses.create(**request)
            request |= {"previous_response_id": response.id, "input": []}
            for call in (item for item in response.output if item.type == "function_call"):
                result = read_file(**json.loads(call.arguments))
                item = {"type": "function_call_output", "call_id": call.call_id, "output": result}
                request["input"].append(item)
    return response.output_text


def openai_agents(stream):
    async def run():
        agent = agents.Agent("helper", tools=[agents.function_tool(read_file)])
        # Its default provider would keep the address of an earlier test.
        async with openai.AsyncOpenAI() as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            if not stream:
                return await agents.Runner.run(agent, QUESTION, run_config=config)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run()).final_output


def anthropic_tool_runner(stream):
    with anthropic.Anthropic() as client:
        runner = client.beta.messages.tool_runner(
            model="local",
            max_tokens=1024,
            messages=[{"role": "user", "content": QUESTION}],
            tools=[anthropic.beta_tool(read_file)],
            stream=stream,
        )
        return runner.until_done().content[-1].text


def pydantic_agent(provider, stream):
    async def run():
        async with pydantic_ai.Agent(f"{provider}:local", tools=[read_file]) as agent:
            if not stream:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

    return asyncio.run(run())


def without_the_offer_of_a_thread(responses):
    """Anthropic's tool runner first asks the server to keep the conversation, and takes a no."""
    return responses[1:] if "thread_unsupported_request" in responses[0].text else responses


LOOPS = {
    "openai-chat": (openai_chat, "chat"),
    "openai-responses": (openai_responses, "responses"),
    "openai-agents": (openai_agents, "responses"),
    "anthropic": (anthropic_tool_runner, "messages"),
    "pydantic-ai-openai": (partial(pydantic_agent, "openai"), "responses"),
    "pydantic-ai-anthropic": (partial(pydantic_agent, "anthropic"), "messages"),
}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_two_step_tool_loop(granite, monkeypatch, name, stream):
    loop, api = LOOPS[name][0], APIS[LOOPS[name][1]]
    with recording_proxy(granite) as (url, responses):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
        answer = loop(stream)
    assert "17" in answer
    responses = without_the_offer_of_a_thread(responses)
    assert {(r.path, r.status) for r in responses} == {(api.path, 200)}
    assert not stream or all(response.is_stream for response in responses)
    replies = [api.read(response.text, response.is_stream) for response in responses]
    assert [reply.calls for reply in replies] == [
        [("read_file", {"path": "start.txt"})],
        [("read_file", {"path": "code.txt"})],
        [],
    ]
    assert replies[-1].content == answer


@pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)
def test_a_coding_agents_second_turn_hits_the_cache(granite, agent):
    first = agent.send(granite, QUESTION, [FUNCTION])
    assert first.calls == [("read_file", {"path": "start.txt"})]
    history = agent.with_results(first, read_file("start.txt"))
    second = agent.send(granite, QUESTION, [FUNCTION], history)
    assert second.calls == [("read_file", {"path": "code.txt"})]
    assert second.cached_tokens >= first.prompt_tokens - UNCACHED_TOKENS


PAGE = (ROOT / "docs/agents.md").read_text()
EXAMPLES = dict(re.findall(r"^## ([^\n]+)\n(?:(?!^## ).)*?```python\n(.*?)```", PAGE, re.M | re.S))


@pytest.mark.parametrize("heading", EXAMPLES)
def test_an_example_in_the_docs_runs(granite, heading):
    assert len(EXAMPLES) == PAGE.count("```python")
    assert "http://127.0.0.1:3000" in EXAMPLES[heading]
    with recording_proxy(granite) as (url, responses):
        program = EXAMPLES[heading].replace("http://127.0.0.1:3000", url)
        output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=300)
    assert "17" in output
    assert [r.status for r in without_the_offer_of_a_thread(responses)] == [200, 200]
