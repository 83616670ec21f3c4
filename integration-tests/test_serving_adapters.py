"""Adapters through the launcher: choosing, loading and unloading them, and crashes."""

import json
import shutil

import openai
import pytest

from driving import Output, random_prompts
from lora import KINDS, save_adapter
from matching import Reference, assert_greedy_match
from servers import launched, wait_until

(PROMPT,) = random_prompts([70])
ASKED = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def root(checkpoint, tmp_path_factory):
    root, base = tmp_path_factory.mktemp("lora"), checkpoint("tiny-llama")
    (root / "base").symlink_to(base)
    for seed, (kind, settings) in enumerate(KINDS.items()):
        save_adapter(base, root / "open" / kind, seed, root / kind, **settings)
    save_adapter(base, root / "open/wide", r=40)
    shutil.move(root / "open/all", root / "private")
    return root


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)])
def server(root, request):
    flags = ("--lora-adapters", f"org/first={root}/private", "--runtime-adapters", root / "open")
    with launched(root / "base", "--dtype", "float32", "--num-shard", request.param, *flags) as own:
        yield own


def load(server, name, path, **fields):
    return server.post(
        "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path} | fields
    )


def listed(server):
    return [model["id"] for model in server.get("/v1/models").json()["data"][1:]]


def answer(server, model, tokens=8, **fields):
    body = server.ok("/v1/completions", model=model, max_tokens=tokens, **ASKED | fields)
    cached = body["usage"]["prompt_tokens_details"]["cached_tokens"]
    return body["choices"][0]["logprobs"]["token_logprobs"], cached


def begin(server, model, tokens=1500):
    events = server.events("/v1/completions", model=model, max_tokens=tokens, stream=True, **ASKED)
    return next(events), events


def rest(first, events):
    *chunks, last = first, *events
    assert last == "[DONE]"
    return [p for chunk in chunks for p in chunk["choices"][0]["logprobs"]["token_logprobs"]]


def check(server, merged, adapter_id):
    asked = {"adapter_id": adapter_id, "max_new_tokens": 12, "decoder_input_details": True}
    details = server.ok("/generate", inputs="The fog came in", parameters=asked)["details"]
    prompt, tokens = ([t["id"] for t in details[part]] for part in ("prefill", "tokens"))
    output = Output(prompt, tokens, [token["logprob"] for token in details["tokens"]])
    assert_greedy_match(Reference(merged), [output])


def test_a_request_chooses_by_adapter_id_or_by_model(server, root):
    check(server, root / "all", "org/first")
    check(server, root / "base", None)
    client = openai.OpenAI(base_url=f"{server.base_url}/v1", api_key="-")
    assert [model.id for model in client.models.list()] == [str(root / "base"), "org/first"]
    assert client.models.retrieve("org/first").parent == str(root / "base")

    def chat(model):
        messages = [{"role": "user", "content": "Hello"}]
        reply = client.chat.completions.create(model=model, messages=messages, max_tokens=8, seed=1)
        assert reply.model == (model if model == "org/first" else str(root / "base"))
        return reply.choices[0].message.content

    assert chat("tgi") == chat("dummy") == chat(str(root / "base")) != chat("org/first")
    with pytest.raises(openai.NotFoundError, match="no 'org/frist'"):
        chat("org/frist")
    refused = server.post("/generate", json={"inputs": "a", "parameters": {"adapter_id": "x"}})
    assert refused.status_code == 422


def test_no_adapter_gets_anothers_cache_even_under_the_same_name(server, root):
    shutil.copytree(root / "open/attention", root / "open/changing", dirs_exist_ok=True)
    assert load(server, "a", "changing").status_code == 200
    seen = []
    for model in ("tgi", "org/first", "a", "a"):
        if len(seen) == 3:
            shutil.copytree(root / "open/patterns", root / "open/changing", dirs_exist_ok=True)
            assert load(server, "a", "changing", load_inplace=True).status_code == 200
        (first, none), (again, cached) = (answer(server, model, cache_salt="k") for _ in range(2))
        assert (none, cached) == (0, 64)
        assert first == pytest.approx(again, abs=1e-4)
        assert first == pytest.approx(answer(server, model, cache_salt=f"{len(seen)}")[0], abs=1e-4)
        assert first not in seen
        seen.append(first)
    check(server, root / "patterns", "a")
    server.ok("/v1/unload_lora_adapter", lora_name="a")


def test_unloading_and_failing_to_load_harm_no_running_request(server, root):
    assert load(server, "b", str(root / "open/attention")).status_code == 200
    expected, stream = answer(server, "b", 1500)[0], begin(server, "b")
    server.ok("/v1/unload_lora_adapter", lora_name="b")
    for name, path, cause in [
        ("b", "wide", "rank 40, and --max-lora-rank is 32"),
        ("b", "../private", "is not a folder within"),
        ("b", ".", "has no adapter_config.json"),
        ("org/first", "attention", "is loaded"),
        ("tgi", "attention", "means the base model"),
    ]:
        refused = load(server, name, path)
        assert (refused.status_code, cause in refused.text) == (400, True), refused.text
    assert load(server, "org/first", "wide", load_inplace=True).status_code == 400
    assert rest(*stream) == pytest.approx(expected, abs=1e-4)
    assert listed(server) == ["org/first"]
    for path, body in (
        ("completions", {"model": "b"} | ASKED),
        ("unload_lora_adapter", {"lora_name": "b"}),
    ):
        assert server.post(f"/v1/{path}", json=body).status_code == 404
    check(server, root / "all", "org/first")


@pytest.mark.slow
def test_adapters_outlive_a_shard_and_a_router_unless_their_files_have_gone(server, root):
    shutil.copytree(root / "open/patterns", root / "open/doomed")
    assert load(server, "c", "attention").status_code == 200
    assert load(server, "d", "doomed").status_code == 200
    shutil.rmtree(root / "open/doomed")
    expected, shard = answer(server, "c", 1900)[0], server.process.components("shard")[-1]
    kept, doomed = begin(server, "c", 1900), begin(server, "d", 1900)
    shard.kill()
    assert rest(*kept) == pytest.approx(expected, abs=1e-4)
    assert "the adapter was lost" in json.dumps([*doomed[1]][-1])

    (router,) = server.process.components("router")
    router.kill()
    wait_until(lambda: server.process.log.count("Serving") == 2)
    assert listed(server) == ["org/first", "c"]
    check(server, root / "attention", "c")


@pytest.mark.slow
def test_the_rest_recover_though_a_first_adapter_has_gone_and_one_has_changed(root, tmp_path):
    folders = {name: shutil.copytree(root / "private", tmp_path / name) for name in ("a", "b")}
    flag = f"a={folders['a']},b={folders['b']},c={root}/open/patterns"
    with launched(root / "base", "--dtype", "float32", "--lora-adapters", flag) as server:
        shutil.rmtree(folders["a"])
        shutil.copytree(root / "open/attention", folders["b"], dirs_exist_ok=True)
        server.process.components("shard")[0].kill()
        check(server, root / "patterns", "c")
        assert listed(server) == ["c"]


@pytest.mark.slow
def test_adapters_come_from_the_hubs_cache_at_the_start_and_later(root, tmp_path):
    repository = tmp_path / "models--org--lora"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, kind in (("main", "a" * 40, "attention"), ("v2", "b" * 40, "patterns")):
        shutil.copytree(root / "open" / kind, repository / "snapshots" / commit)
        (repository / "refs" / revision).write_text(commit)
    flags = ("--lora-adapters", "org/lora@v2", "--runtime-adapters", "hub")
    flags += ("--dtype", "float32", "--huggingface-hub-cache", tmp_path)
    with launched(root / "base", *flags, env={"HF_HUB_OFFLINE": "1"}) as server:
        assert load(server, "later", "org/lora").status_code == 200
        assert load(server, "missing", "org/other").status_code == 400
        check(server, root / "patterns", "org/lora")
        check(server, root / "attention", "later")
