"""What the model's generation_config.json and chat template make of a request on /v1."""

import datetime
import json

import pytest

from outrider_proto import generate_pb2 as pb
from outrider_router.api.model_defaults import ModelDefaults
from outrider_runtime.errors import StartupError
from tiny_tokenizers import TEMPLATE

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
SAMPLING = {
    "temperature": 0.5,
    "top_k": 20,
    "top_p": 0.75,
    "min_p": 0.125,
    "typical_p": 0.5,
    "repetition_penalty": 1.25,
    "presence_penalty": 1.5,
    "frequency_penalty": 0.5,
}
CONFIG = SAMPLING | {"do_sample": True, "max_new_tokens": 5, "num_beams": 4, "min_length": 0}
SHOWS_VARIABLES = (
    "{{ reasoning_effort }},{{ enable_thinking }},{{ verbosity }},"
    "{% for document in documents or [] %}{{ document.text }}{% endfor %},"
    "{% for message in messages %}{{ message.reasoning_content }}{{ message.reasoning }}"
    "{{ message.name }}{% endfor %}|"
)


@pytest.fixture(scope="module")
def router(start_router):
    with start_router(
        "byte_level",
        "--trust-request-chat-template",
        template=SHOWS_VARIABLES + TEMPLATE,
        generation_config=CONFIG,
    ) as router:
        router.force(" north")
        yield router


def sampling(router, path, **body):
    router.ok(path, **body)
    return router.shard.last_row.sampling


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HELLO}),
        ("/v1/completions", {"prompt": "A"}),
        ("/invocations", {"messages": HELLO}),
        ("/invocations", {"prompt": "A"}),
    ],
)
def test_an_unset_field_takes_the_models_default_and_a_given_one_stays(router, path, body):
    def got(**fields):
        return sampling(router, path, seed=1, **body, **fields)

    assert got() == got(**dict.fromkeys(SAMPLING)) == pb.Sampling(seed=1, **SAMPLING)
    assert got(top_k=3) == pb.Sampling(seed=1, **SAMPLING | {"top_k": 3})
    ones = dict.fromkeys(["temperature", "top_p", "typical_p", "repetition_penalty"], 1)
    assert got(**dict.fromkeys(SAMPLING, 0) | ones) == pb.Sampling(seed=1, **ones)


def test_the_models_length_is_the_default_in_chat_alone(router):
    def length(path, **body):
        return router.ok(path, **body)["usage"]["completion_tokens"]

    assert length(CHAT, messages=HELLO) == 5
    assert length(CHAT, messages=HELLO, max_tokens=7) == length(CHAT, messages=HELLO, min_tokens=7)
    assert length("/v1/completions", prompt="A") == 16


def test_tgis_routes_take_no_defaults_and_the_log_names_them(router):
    parameters = {"do_sample": True, "seed": 1, "max_new_tokens": 1}
    got = sampling(router, "/generate", inputs="A", parameters=parameters)
    assert got == pb.Sampling(seed=1, temperature=1)
    assert all(f"{name}={value}" in router.process.log for name, value in SAMPLING.items())
    assert "not applied from generation_config.json: num_beams\n" in router.process.log


@pytest.fixture(scope="module")
def overridden(start_router, tmp_path_factory):
    """Flags replace the model's chat template, and turn off its generation_config.json."""
    template = "{{ strftime_now('%Y') }} {{ mood }} {{ messages[0] | tojson }}"
    config = tmp_path_factory.mktemp("template") / "config.json"
    config.write_text(json.dumps({"chat_template": template}))
    flags = ("--generation-config=none", "--tokenizer-config-path", config)
    with start_router("byte_level", *flags, generation_config=CONFIG | {"top_p": 7}) as router:
        yield router


def test_a_flag_turns_them_off_and_spares_a_bad_file(overridden):
    got = sampling(overridden, CHAT, messages=HELLO, seed=1, max_tokens=1)
    assert got == pb.Sampling(seed=1, temperature=1)


def test_a_template_has_transformers_functions_and_the_callers_variables(overridden):
    years = {datetime.date.today().year}
    messages = [{"role": "user", "content": "<é>"}]
    reply = overridden.ok(
        "/chat_tokenize", messages=messages, chat_template_kwargs={"mood": "calm"}
    )
    year, rest = reply["templated_text"].split(" ", 1)
    assert int(year) in years | {datetime.date.today().year}
    assert rest == 'calm {"role": "user", "content": "<é>"}'


def read(folder, **config):
    (folder / "generation_config.json").write_text(json.dumps(config))
    return ModelDefaults.read(folder).sampling


def test_only_an_explicit_do_sample_of_false_is_greedy(tmp_path):
    assert ModelDefaults.read(tmp_path) == ModelDefaults()
    assert read(tmp_path, _from_model_config=True, top_k=None, max_length=20) == {}
    assert read(tmp_path, temperature=0.6, top_k=50.0) == {"temperature": 0.6, "top_k": 50}
    assert read(tmp_path, temperature=0.6, do_sample=False) == {"temperature": 0}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", "warm"),
        ("temperature", float("nan")),
        ("top_k", 1.5),
        ("top_p", 95),
        ("repetition_penalty", 0),
        ("max_new_tokens", 0),
    ],
)
def test_a_bad_value_stops_the_start_with_its_name_and_file(tmp_path, name, value):
    with pytest.raises(StartupError, match=rf"{name} in .*generation_config\.json.*config none"):
        read(tmp_path, **{name: value})


def prompt(router, messages=HELLO, **fields):
    router.ok(CHAT, messages=messages, max_tokens=1, **fields)
    text = router.tokenizer.decode(router.shard.last_row.token_ids, skip_special_tokens=False)
    assert router.ok("/chat_tokenize", messages=messages, **fields)["templated_text"] == text
    return text.partition("|")[0]


def test_effort_verbosity_and_documents_reach_the_template(router):
    assert prompt(router) == ",,,,"
    assert prompt(router, reasoning_effort="none") == "none,False,,,"
    assert prompt(router, reasoning_effort="low") == "low,True,,,"
    switched_off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert prompt(router, reasoning_effort="low", **switched_off) == "low,False,,,"
    for kwargs in ({"thinking": False}, {"enable_thinking": None}):
        got = prompt(router, reasoning_effort="none", chat_template_kwargs=kwargs)
        assert got == "none,False,,,"
    assert prompt(router, verbosity="low", documents=[{"text": "Cod"}]) == ",,low,Cod,"


def test_a_messages_reasoning_reaches_the_template_under_both_names(router):
    forms = [
        {"reasoning": "Hm"},
        {"reasoning_content": "Hm"},
        {"content": [{"type": "thinking", "thinking": "Hm"}]},
    ]
    for form in forms:
        said = {"role": "assistant", "content": "Yes", "name": "Al"} | form
        assert prompt(router, [*HELLO, said, *HELLO]) == ",,,,HmHmAl"


def test_a_trusted_request_may_bring_its_own_template(router):
    assert prompt(router, chat_template="Q: {{ messages[0].content }}") == "Q: Hello"
    assert prompt(router) == ",,,,"
    response = router.post(CHAT, json={"messages": HELLO, "chat_template": "{% if %}"})
    assert (response.status_code, response.json()["error_type"]) == (400, "template_error")
