"""Real clients on the routes for embeddings, reranking and classifying, and the playground."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError, ValidationError
from playwright.sync_api import expect, sync_playwright
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from outrider_router.api.app import DIALECTS
from outrider_router.api.model_tasks import PATHS
from pooling_servers import EMBEDDER, KEY, LABELS, PROMPTS, RERANKER, link_embedder, save_classifier
from recordings import encode as encode_audio
from recordings import speak
from servers import launched, wait_until

pytestmark = pytest.mark.slow

QUERY = "Which city is the capital of France?"
TEXTS = ["Cats sleep all day.", "Paris is the capital of France.", "Lyon lies on the Rhône. 森"]
LONG = "The tide comes in. " * 150
# cl100k_base's ids for "hello world".
TIKTOKEN_IDS = [[15339, 1917]]
MARKUP = "<img src=x onerror=\"document.title='taken'\"> & <b>bold</b>"


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = link_embedder(tmp_path_factory.mktemp("embedder"))
    with launched(folder, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    flags = ("--api-key", KEY, "--max-concurrent-requests", 1, "--payload-limit", 1_000_000)
    with launched(RERANKER, "--dtype", "float32", *flags) as server:
        server.headers["authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def classifier_folder(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def classifier(classifier_folder):
    with launched(classifier_folder, "--dtype", "float32", "--http-workers", 1) as server:
        yield server


@pytest.fixture(scope="module")
def encode():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(EMBEDDER, device="cpu").encode


@pytest.fixture(scope="module")
def pair_logits():
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(RERANKER, device="cpu")
    return lambda query, texts: model.predict([(query, text) for text in texts])


@pytest.fixture(scope="module")
def class_logits(classifier_folder):
    tokenizer = AutoTokenizer.from_pretrained(classifier_folder)
    model = AutoModelForSequenceClassification.from_pretrained(classifier_folder)

    @torch.no_grad()
    def logits(one):
        if isinstance(one, str):
            return model(tokenizer(one, return_tensors="pt").input_ids).logits[0]
        return model(tokenizer.apply_chat_template(one, return_tensors="pt").input_ids).logits[0]

    return logits


@pytest.fixture(scope="module")
def openai_client(embedder):
    import openai

    with openai.OpenAI(base_url=str(embedder.base_url.join("/v1")), api_key="-") as client:
        yield client


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def sigmoid(logits):
    return torch.tensor(logits).sigmoid().numpy()


def vectors(server, **body):
    return [item["embedding"] for item in server.ok("/v1/embeddings", **body)["data"]]


def refusal(server, path, **body):
    """The status and the message, in whichever dialect."""
    response = server.post(path, json=body)
    error = response.json().get("error", response.json())
    return response.status_code, error if isinstance(error, str) else error["message"]


def hub_client(server):
    return InferenceClient(str(server.base_url), api_key=KEY)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])  # by default, base64
def test_openais_client_gets_the_vectors_of_sentence_transformers(openai_client, encode, options):
    answer = openai_client.embeddings.create(model="any", input=TEXTS, **options)
    close([item.embedding for item in answer.data], encode(TEXTS))
    assert [item.index for item in answer.data] == [0, 1, 2]
    assert answer.model == openai_client.models.list().data[0].id
    tokens = sum(map(len, AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS).input_ids))
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == tokens

    short = openai_client.embeddings.create(model="any", input=QUERY, dimensions=64, **options)
    start = encode(QUERY)[:64]
    close(short.data[0].embedding, start / np.linalg.norm(start))


def test_a_request_chooses_among_the_models_prompts(embedder, encode):
    assert embedder.get("/info").json()["pooling"]["prompts"] == PROMPTS
    as_query, as_document = (encode([prompt + QUERY]) for prompt in PROMPTS.values())
    close(vectors(embedder, input=QUERY, input_type="query"), as_query)
    close(vectors(embedder, input=QUERY, input_type="passage"), as_document)
    close(hub_client(embedder).feature_extraction(QUERY, prompt_name="document"), as_document)


def test_an_answer_of_many_writes_has_each_vector_in_its_place(embedder, encode):
    inputs = ["sea", "sky", "land"] * 100
    response = embedder.post("/v1/embeddings", json={"input": inputs})
    assert response.headers["transfer-encoding"] == "chunked"
    assert [item["index"] for item in response.json()["data"]] == list(range(300))
    close([item["embedding"] for item in response.json()["data"]], encode(inputs))


def test_token_ids_give_the_vector_of_their_text(embedder, encode):
    tokenizer = AutoTokenizer.from_pretrained(EMBEDDER)
    ids, long_ids = tokenizer([QUERY, LONG]).input_ids
    close(vectors(embedder, input=ids), encode([QUERY]))
    close(vectors(embedder, input=[ids[1:-1], ids], add_special_tokens=True), encode([QUERY] * 2))
    close(vectors(embedder, input=long_ids, truncate=True), encode([LONG]))
    bare = vectors(embedder, input=ids[1:-1], add_special_tokens=False)
    close(bare, vectors(embedder, input=QUERY, add_special_tokens=False))
    assert np.dot(bare[0], encode(QUERY)) < 0.99


def test_langchain_works_with_text_and_is_told_so_if_it_sends_ids(embedder, encode, monkeypatch):
    import openai
    import tiktoken
    from langchain_openai import OpenAIEmbeddings

    options = {"base_url": str(embedder.base_url.join("/v1")), "api_key": "-"}
    with_text = OpenAIEmbeddings(check_embedding_ctx_length=False, **options)
    close(with_text.embed_documents(TEXTS), encode(TEXTS))
    close(with_text.embed_query(QUERY), encode(QUERY))
    with_text.model_kwargs = {"extra_body": {"truncate": True}}
    close(with_text.embed_query(LONG), encode(LONG))

    # In place of the vocabulary that tiktoken would download.
    ranks = {bytes([byte]): 2000 + byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=r".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda _: encoding)
    with pytest.raises(openai.BadRequestError, match="set check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**options).embed_documents(TEXTS)


def test_the_hubs_client_embeds_and_compares(embedder, encode):
    client = hub_client(embedder)
    close(client.feature_extraction(TEXTS), encode(TEXTS))
    cut = client.feature_extraction(LONG, truncate=True, truncation_direction="right")
    close(cut, encode([LONG]))
    raw = client.feature_extraction(QUERY, normalize=False, dimensions=300)[0]
    assert np.linalg.norm(raw) > 2
    close(raw / np.linalg.norm(raw), client.feature_extraction(QUERY, dimensions=300)[0])
    close(client.sentence_similarity(QUERY, TEXTS), encode(TEXTS) @ encode(QUERY))
    with pytest.raises(ValidationError, match="it serves POST /v1/embeddings"):
        client.text_generation(QUERY, max_new_tokens=8)


def test_an_embedder_scores_and_reranks_by_cosine(embedder, encode):
    queries, documents = (encode([QUERY, *TEXTS], prompt=prompt) for prompt in PROMPTS.values())
    cosines = documents[1:] @ queries[0]
    scores = embedder.ok("/score", text_1=QUERY, text_2=TEXTS)["data"]
    close([item["score"] for item in scores], cosines)
    pairwise = embedder.ok("/v1/score", queries=TEXTS, documents=TEXTS[::-1])["data"]
    close([item["score"] for item in pairwise], (queries[1:] * documents[:0:-1]).sum(1))
    results = embedder.ok("/rerank", query=QUERY, documents=TEXTS)["results"]
    assert [result["index"] for result in results] == [1, 2, 0]
    close([result["relevance_score"] for result in results], cosines[[1, 2, 0]])
    instructed = embedder.ok("/score", queries=QUERY, documents=TEXTS, instruction="Find cats: ")
    close(
        [item["score"] for item in instructed["data"]],
        documents[1:] @ encode(f"Find cats: {QUERY}"),
    )


def test_coheres_clients_rerank(reranker, pair_logits):
    import cohere

    options = {"api_key": KEY, "base_url": str(reranker.base_url).rstrip("/")}
    expected = sigmoid(pair_logits(QUERY, TEXTS))
    second = cohere.ClientV2(**options)
    answer = second.rerank(model="any", query=QUERY, documents=TEXTS, top_n=2)
    assert [result.index for result in answer.results] == [1, 2]
    close([result.relevance_score for result in answer.results], expected[[1, 2]])
    assert answer.meta.tokens.input_tokens > 30

    first = cohere.Client(**options)
    documents = [{"text": text, "source": "atlas"} for text in TEXTS]
    best = first.rerank(query=QUERY, documents=documents, return_documents=True).results[0]
    assert (best.document.text, best.document.source) == (TEXTS[1], "atlas")
    fields = [{"title": "Paris", "body": "is the capital of France.", "text": "unread"}]
    (only,) = first.rerank(query=QUERY, documents=fields, rank_fields=["title", "body"]).results
    close(only.relevance_score, expected[1])

    with pytest.raises(cohere.BadRequestError) as refused:
        second.rerank(model="any", query=QUERY, documents=["a", LONG])
    assert "input 1 has 761 tokens, and the limit is 512" in refused.value.body["message"]
    with pytest.raises(cohere.UnauthorizedError):
        cohere.ClientV2(**options | {"api_key": "wrong"}).rerank(
            model="", query="a", documents=["b"]
        )


def test_each_dialect_has_its_own_form_of_a_rerankers_scores(reranker, pair_logits):
    logits = pair_logits(QUERY, TEXTS)
    for path in ("/rerank", "/v1/rerank"):
        jina = reranker.ok(path, model="jina", query=QUERY, documents=TEXTS, top_n=1)
        score = pytest.approx(sigmoid(logits)[1], abs=1e-4)
        best = {"index": 1, "relevance_score": score, "document": {"text": TEXTS[1]}}
        assert jina["results"] == [best]
        assert (jina["model"], jina["usage"]["total_tokens"] > 30) == (RERANKER, True)
    for path in ("/rerank", "/", "/invocations"):
        tei = reranker.ok(path, query=QUERY, texts=TEXTS, raw_scores=True, return_text=True)
        assert [rank["text"] for rank in tei] == [TEXTS[1], TEXTS[2], TEXTS[0]]
        close([rank["score"] for rank in tei], logits[[1, 2, 0]])
    assert reranker.ok("/rerank", query=QUERY, texts=TEXTS)[0] == {"index": 1, "score": score}
    scores = reranker.ok("/score", queries=QUERY, documents=TEXTS)["data"]
    close([item["score"] for item in scores], logits)  # this model's activation is the identity
    prediction = [{"label": "LABEL_0", "score": score}]
    assert reranker.ok("/predict", inputs=[QUERY, TEXTS[1]]) == prediction
    assert reranker.ok("/predict", inputs=[["a"], [QUERY, TEXTS[1]]])[1] == prediction
    assert reranker.ok("/", inputs={"text": QUERY, "text_pair": TEXTS[1]}) == [prediction]


def test_zero_shot_labels_are_refused_not_replaced_by_the_models(classifier):
    with pytest.raises(HfHubHTTPError, match="candidate_labels: is not supported"):
        InferenceClient(str(classifier.base_url)).zero_shot_classification("a", ["pets", "tax"])


def test_a_classifier_gives_transformers_probabilities(classifier, class_logits):
    logits = torch.stack([class_logits(text) for text in TEXTS])
    data = classifier.ok("/classify", input=TEXTS)["data"]
    close([item["probs"] for item in data], logits.softmax(1))
    assert [item["label"] for item in data] == [LABELS[best] for best in logits.argmax(1)]
    close(
        classifier.ok("/classify", input=TEXTS[0], use_activation=False)["data"][0]["probs"],
        logits[0],
    )
    chat = [{"role": "user", "content": QUERY}, {"role": "assistant", "content": "Paris"}]
    close(
        classifier.ok("/classify", messages=chat)["data"][0]["probs"], class_logits(chat).softmax(0)
    )

    def check(predictions, scores, count=3):
        order = scores.argsort(descending=True)[:count]
        assert [one["label"] for one in predictions] == [LABELS[label] for label in order]
        close([one["score"] for one in predictions], scores[order])

    check(classifier.ok("/predict", inputs=TEXTS[0]), logits[0].softmax(0))
    check(classifier.ok("/predict", inputs=[[TEXTS[1]]], raw_scores=True)[0], logits[1])
    check(classifier.ok("/", inputs=TEXTS[:2])[1], logits[1].softmax(0))
    classify = hub_client(classifier).text_classification
    check(classify(TEXTS[0]), logits[0].softmax(0))
    check(classify(TEXTS[0], top_k=2, function_to_apply="sigmoid"), logits[0].sigmoid(), 2)
    with pytest.raises(HfHubHTTPError, match="it serves POST /classify, /predict"):
        hub_client(classifier).sentence_similarity(QUERY, TEXTS)


@pytest.mark.parametrize(
    ("server", "path", "body", "status", "words"),
    [
        ("embedder", "/v1/embeddings", {"input": ["a", LONG]}, 400, "752 tokens.* 256"),
        ("embedder", "/embed", {"inputs": ["a", LONG]}, 413, "752 tokens.* 256"),
        ("embedder", "/", {"inputs": ["a", LONG]}, 422, "752 tokens.* 256"),
        ("embedder", "/score", {"queries": "a", "documents": ["a", LONG]}, 400, "754.* 256"),
        (
            *("embedder", "/similarity"),
            {"inputs": {"source_sentence": "a", "sentences": ["a", LONG]}},
            *(413, "752 tokens.* 256"),
        ),
        ("reranker", "/v1/rerank", {"query": "a", "documents": ["a", LONG]}, 400, "754.* 512"),
        ("reranker", "/rerank", {"query": "a", "texts": ["a", LONG]}, 413, "754.* 512"),
        ("reranker", "/predict", {"inputs": [["a"], ["a", LONG]]}, 413, "754.* 512"),
        ("classifier", "/classify", {"input": ["a", LONG]}, 400, r"\d+ tokens.* 12\d"),
    ],
)
def test_a_long_text_is_refused_unless_the_request_asks_to_cut_it(
    request, server, path, body, status, words
):
    server = request.getfixturevalue(server)
    found, message = refusal(server, path, **body)
    assert found == status
    assert re.search(f"input 1 has {words}; with truncate set to true", message)
    wait_until(lambda: re.search(f"path={path} .*input . has . tokens", server.process.log))
    server.ok(path, **body, truncate=True)
    server.ok(path, **body, truncate_prompt_tokens=-1)


def test_truncation_keeps_what_it_is_asked_to(embedder, reranker, encode, pair_logits):
    text = "red green blue white black"
    close(vectors(embedder, input=text, truncate_prompt_tokens=4), encode(["red green"]))
    cut = embedder.ok("/embed", inputs=text, truncate_prompt_tokens=4, truncation_direction="Left")
    close(cut, encode(["white black"]))
    body = {"documents": [TEXTS[1], "Paris", LONG], "use_activation": False}
    limits = {"max_tokens_per_doc": 3, "max_tokens_per_query": 2}
    scores = reranker.ok("/score", queries=QUERY, **body, **limits)["data"]
    expected = pair_logits("Which city", ["Paris is the", "Paris", "The tide comes"])
    close([item["score"] for item in scores], expected)
    # LangChain's CohereRerank sends this by default.
    results = reranker.ok("/v2/rerank", query=QUERY, **body, max_tokens_per_doc=4000)["results"]
    found = {result["index"]: result["relevance_score"] for result in results}
    close(found[2], pair_logits(QUERY, [LONG])[0])


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/embeddings", {}, 400, "input: give either it or messages"),
        ("/v1/embeddings", {"input": []}, 400, "input: must be a string"),
        ("/v1/embeddings", {"input": ["a", 1]}, 400, "input: must be a string"),
        (
            "/v1/embeddings",
            {"input": TIKTOKEN_IDS},
            400,
            "input 0 is a list of token ids that lacks",
        ),
        ("/v1/embeddings", {"input": [101, 10**30, 102]}, 400, "are 0 to 30521"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 400, "385 is over this model's 384"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, 400, "embed_dtype: is not"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, 400, "leave no input"),
        ("/v1/embeddings", {"input": [101, 5, 102], "truncate_prompt_tokens": 2}, 400, "2 are add"),
        ("/v1/embeddings", {"input": "a", "task": "retrieval.query"}, 400, "task: is not"),
        ("/v1/embeddings", {"input": "a", "output_dimension": 385}, 400, "385 is over"),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "a"}]}, 400, "send text"),
        ("/embed", {"inputs": "a", "instruction": "b"}, 422, "use input_type or prompt_name"),
        ("/v1/embeddings", {"input": ["a"] * 10_001}, 400, "10001 inputs; the limit is 10000"),
        ("/embed", {"inputs": ["a"] * 10_001}, 413, "10001 inputs; the limit is 10000"),
        ("/embed", {"inputs": "a", "prompt_name": "poem"}, 422, "has no prompt 'poem'"),
        ("/score", {"queries": ["a", "b"], "documents": "c"}, 400, "2 texts for 1 documents"),
        ("/rerank", {"query": "a"}, 422, "one of documents, texts"),
        ("/v1/rerank", {"query": "a", "documents": []}, 400, "documents: "),
        ("/v1/rerank", {"query": "a", "documents": ["b", {"image": "c"}]}, 400, "documents.1: "),
    ],
)
def test_a_bad_request_is_told_its_fault(embedder, path, body, status, words):
    found, message = refusal(embedder, path, **body)
    assert (found, words in message) == (status, True), message


def test_the_key_and_the_limits_on_bodies_and_requests_apply(reranker):
    for path in ("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/predict", "/classify", "/"):
        assert httpx.post(reranker.base_url.join(path), json={}, trust_env=False).status_code == 401
        assert reranker.post(path, json={"query": "a" * 1_000_000}).status_code == 413
    repeated = {"query": "a " * 1000, "documents": ["b"] * 1000, "truncate": True}
    assert "has 2001000 characters" in refusal(reranker, "/v2/rerank", **repeated)[1]

    def status():
        return reranker.post("/v2/rerank", json={"query": "a", "documents": ["b"]}).status_code

    long_work = json.dumps({"query": "a " * 400, "texts": ["b"] * 2000})
    headers = {"content-type": "application/json", "x-api-key": KEY}
    with closing(HTTPConnection(reranker.base_url.host, reranker.base_url.port)) as connection:
        connection.request("POST", "/rerank", long_work, headers)
        wait_until(lambda: reranker.metrics()["tgi_queue_size"])
        assert status() == 429
    wait_until(lambda: status() == 200)
    wait_until(lambda: not reranker.metrics()["tgi_queue_size"])
    assert re.search("path=/rerank .*the client has left", reranker.process.log)


@pytest.mark.parametrize(
    ("server", "tasks"),
    [
        ("embedder", ["embed", "score"]),
        ("reranker", ["score", "classify"]),
        ("classifier", ["classify"]),
    ],
)
def test_every_route_is_either_documented_or_names_those_that_are(request, server, tasks):
    server = request.getfixturevalue(server)
    assert server.get("/info").json()["tasks"] == tasks
    served = [path for task in tasks for path in PATHS[task]]
    documented = server.get("/api-doc/openapi.json").json()["paths"]
    assert documented.keys() >= {*served, "/", "/tokenize"}
    others = {path for dialect in DIALECTS for _, path in dialect.HANDLERS} - {"/v1/score"}
    for path in others - documented.keys():
        status, message = refusal(server, path)
        assert (status in (400, 422), message.endswith(", ".join(served))) == (True, True), path
    assert served[0] in server.get("/v1/responses/resp_1").json()["error"]["message"]

    _, url, *options = shlex.split(re.search("^curl .*", server.process.log, re.M)[0])
    assert server.post(url, json=json.loads(options[-1])).status_code == 200


def test_schemathesis_finds_no_server_error_nor_an_undescribed_answer(embedder, tmp_path):
    run = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run"),
            str(embedder.base_url.join("/api-doc/openapi.json")),
            *(
                "--exclude-tag",
                "Server",
                "--checks",
                "not_a_server_error,response_schema_conformance",
            ),
            *("--seed", "1", "--max-examples", "8", "--phases", "examples,fuzzing", "--no-color"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-6000:]
    assert "Traceback" not in embedder.process.log


@pytest.fixture(scope="module")
def page():
    if not ((chromium := shutil.which("chromium")) or os.environ.get("CI")):
        pytest.skip("needs Chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        expect.set_options(timeout=60_000)
        yield browser.new_page()
        browser.close()


def column(page, number):
    return page.locator(f"section:not([hidden]) td:nth-child({number})")


def test_the_playground_embeds_and_shows_markup_as_text(page, embedder, encode):
    page.goto(str(embedder.base_url.join("/playground")))
    expect(page.get_by_role("tab")).to_have_text(["Embeddings", "Reranking"])
    expect(page.get_by_label("Message")).to_be_hidden()
    expect(page.get_by_label("Temperature")).to_be_hidden()
    page.get_by_label("Texts, one").fill(f"{QUERY}\n\n{MARKUP}")
    page.get_by_role("button", name="Embed").click()
    expect(column(page, 1)).to_have_text([QUERY, MARKUP])
    close(
        [float(text) for text in column(page, 2).all_inner_texts()],
        [1, encode(QUERY) @ encode(MARKUP)],
    )
    assert page.locator(".result img, .result b").count() == 0

    page.get_by_label("Texts, one").fill(LONG)
    page.get_by_role("button", name="Embed").click()
    expect(page.locator("#embed .error")).to_contain_text("752 tokens")
    page.get_by_label("Cut texts").check()
    page.get_by_role("button", name="Embed").click()
    expect(page.locator("#embed .stats")).to_contain_text("384 dimensions · 256 tokens")


def test_the_playground_reranks_with_the_key_and_classifies(page, reranker, classifier):
    page.goto(str(reranker.base_url.join("/playground")))
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("API key").blur()
    expect(page.get_by_role("tab")).to_have_text(["Reranking", "Classifying"])
    page.get_by_label("Documents").fill(f"{MARKUP}\n{TEXTS[1]}")
    page.get_by_role("button", name="Rerank").click()
    expect(column(page, 1)).to_have_text([TEXTS[1], MARKUP])
    page.get_by_role("tab", name="Classifying").click()
    page.get_by_role("button", name="Classify").click()
    expect(column(page, 1)).to_have_text(["LABEL_0"])

    page.goto(str(classifier.base_url.join("/playground")))
    expect(page.get_by_role("tab")).to_have_text(["Classifying"])
    page.get_by_label("Text to classify").fill(QUERY)
    page.get_by_role("button", name="Classify").click()
    expect(column(page, 1)).to_have_text(
        [p["label"] for p in classifier.ok("/predict", inputs=QUERY)]
    )


def test_the_playground_transcribes_an_upload(page, checkpoint):
    def transcribe(content):
        file = {"name": "a.wav", "mimeType": "audio/wav", "buffer": content}
        page.get_by_label("Recording").set_input_files(file)
        page.get_by_role("button", name="Transcribe").click()

    with launched(checkpoint("whisper"), "--dtype", "float32") as server:
        assert "/v1/audio/transcriptions -F file=@" in server.process.log
        assert "it serves POST /v1/audio/transcriptions" in refusal(server, "/v1/embeddings")[1]
        page.goto(str(server.base_url.join("/playground")))
        expect(page.get_by_role("tab")).to_have_text(["Transcription"])
        transcribe(MARKUP.encode())
        expect(page.locator("#transcribe .error")).to_contain_text("audio")
        transcribe(encode_audio(speak("My mother visited the famous restaurant this morning.")))
        expect(column(page, 3)).to_contain_text(["this morning"])
        expect(page.locator("#transcribe .stats")).to_contain_text("english")
