"""Tool calls on granite-4.0-350m, a real model that was trained to make them."""

import json

import openai
import pytest
from transformers import AutoTokenizer

from driving import Output
from matching import Reference, assert_greedy_match

pytestmark = pytest.mark.slow


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool("get_weather", "Get the current weather in a city.", city={"type": "string"}),
    tool("set_lamp", "Switch the lamp on or off.", on={"type": "boolean"}),
]


@pytest.fixture(scope="module")
def chat(granite):
    def chat(messages, **more):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        request = {"model": "granite", "tools": TOOLS, "temperature": 0, "max_tokens": 80}
        return client.chat.completions.create(messages=messages, **request | more)

    with openai.OpenAI(base_url=str(granite.base_url.join("/v1")), api_key="-") as client:
        yield chat


def calls_of(answer):
    calls = answer.choices[0].message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_the_model_and_its_prompt_match_transformers(granite, checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint("granite"))
    messages = [{"role": "user", "content": "Hello"}]
    expected = tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True)
    listed = granite.ok("/chat_tokenize", messages=messages, tools=TOOLS)["tokenize_response"]
    assert [token["id"] for token in listed] == expected["input_ids"]

    parameters = {"max_new_tokens": 8, "details": True}
    tokens = granite.ok("/generate", inputs="A small boat", parameters=parameters)["details"][
        "tokens"
    ]
    output = Output(
        tokenizer("A small boat")["input_ids"],
        [t["id"] for t in tokens],
        [t["logprob"] for t in tokens],
    )
    assert_greedy_match(Reference(checkpoint("granite")), [output])


def test_a_grammar_may_spell_out_an_added_token(granite):
    grammar = {"type": "regex", "value": "<think>a</think>b"}
    answer = granite.ok("/generate", inputs="A", parameters={"grammar": grammar})
    assert answer["generated_text"] == "<think>a</think>b"


def test_a_round_trip(chat):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    asked = chat(messages)
    assert calls_of(asked) == [("get_weather", {"city": "Oslo"})]
    assert asked.choices[0].finish_reason == "tool_calls"

    message = asked.choices[0].message
    result = {
        "role": "tool",
        "tool_call_id": message.tool_calls[0].id,
        "content": '{"celsius": -17}',
    }
    chunks = list(chat([*messages, message, result], stream=True, max_tokens=30))
    assert "17" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_parallel_calls_streamed(chat):
    arguments = {}
    for chunk in chat("What is the weather in Oslo and in Lima?", stream=True):
        for piece in chunk.choices[0].delta.tool_calls or ():
            arguments[piece.index] = arguments.get(piece.index, "") + piece.function.arguments
    assert [json.loads(text) for text in arguments.values()] == [{"city": "Oslo"}, {"city": "Lima"}]


def test_a_call_is_made_when_forced_and_only_then(chat):
    assert calls_of(chat("Say hello.", max_tokens=8)) == []
    assert len(calls_of(chat("Say hello.", tool_choice="required", parallel_tool_calls=False))) == 1
    named = {"type": "function", "function": {"name": "set_lamp"}}
    ((name, arguments),) = calls_of(chat("What is the weather in Oslo?", tool_choice=named))
    assert (name, list(map(type, arguments.values()))) == ("set_lamp", [bool])


def test_a_strict_tool_fits_its_schema_under_auto(chat):
    # Left to itself, the model writes the city's name.
    weather = tool("get_weather", "Get the weather in a city.", city={"pattern": "^[A-Z]{3}$"})
    weather["function"]["parameters"]["properties"]["city"]["type"] = "string"
    weather["function"]["strict"] = True
    tools = [weather, TOOLS[1]]
    answer = chat("What is the weather in Paris and in Oslo?", tools=tools, stop=["city"])
    cities = [arguments["city"] for _, arguments in calls_of(answer)]
    assert [len(city) for city in cities if city.isupper()] == [3, 3]
    assert answer.choices[0].finish_reason == "tool_calls"
    words = chat("Say hello.", tools=tools).choices[0]
    assert (words.message.tool_calls, words.finish_reason) == (None, "stop")
    assert "hello" in words.message.content.lower()
