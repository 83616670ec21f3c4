"""How vectors are written, and what a model that generates says on the other tasks' routes."""

import base64
import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from outrider_router.api.model_tasks import PATHS, Task
from outrider_router.api.pooling.response import Listing
from outrider_router.api.pooling.token_ids import with_own_ids
from outrider_router.api.pooling.vectors import as_bytes, as_lists
from outrider_router.engine.pooling_activations import normalized, sigmoid
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.pooling.request import PoolingRequest


def test_any_finite_float32_reads_back_exactly_from_json_and_base64():
    bits = np.random.default_rng(0).integers(0, 2**32, 50_000, dtype=np.uint32).view(np.float32)
    limits, powers = np.finfo(np.float32), np.float32(10.0 ** np.arange(-44, 39))
    edges = np.float32([0, limits.max, limits.min, limits.smallest_subnormal])
    values = np.concatenate([bits[np.isfinite(bits)], edges, powers, np.nextafter(powers, 0)])[None]
    assert np.array_equal(np.float32(json.loads(msgspec.json.encode(as_lists(values)))), values)
    (text,) = json.loads(msgspec.json.encode(as_bytes(values[:, :99])))
    assert np.array_equal(np.frombuffer(base64.b64decode(text), "<f4"), values[0, :99])


def test_a_float_has_at_most_nine_digits():
    assert msgspec.json.encode(as_lists(np.float32([[0.1, -1 / 3]]))) == (
        b"[[0.100000001,-0.333333343]]"
    )


def test_zero_vectors_and_large_logits_stay_finite_and_in_order():
    assert normalized(np.zeros((1, 3), np.float32)).tolist() == [[0, 0, 0]]
    assert np.all(np.diff(sigmoid(np.float32([-1e30, -30, 0, 20, 21, 1e30]))) > 0)


@pytest.mark.parametrize(("length", "parts"), [(1, 1), (4, 1), (5, 2), (8, 2), (9, 3)])
@pytest.mark.parametrize("within", [None, ({"model": "]}"}, "data")])
def test_the_parts_of_a_listing_join_to_its_json(length, parts, within):
    items = list(range(length))
    written, has_more = zip(
        *Listing(length, items.__getitem__, 0, 8192, within).parts(), strict=True
    )
    assert has_more == (True,) * (parts - 1) + (False,)
    assert json.loads(b"".join(written)) == ({"model": "]}", "data": items} if within else items)


def test_without_special_tokens_to_go_by_ids_for_openais_models_are_still_refused():
    engine = SimpleNamespace(
        tokenizer=SimpleNamespace(leading_ids=[], trailing_ids=[]),
        limits=SimpleNamespace(max_input_tokens=8),
    )
    own = PoolingRequest([[5, 6]], model="mine")
    assert with_own_ids(own, engine, add_special_tokens=None) == own
    foreign = PoolingRequest(["text", [5, 6]], model="text-embedding-ada-002")
    assert with_own_ids(foreign, engine, add_special_tokens=False) == foreign
    with pytest.raises(InvalidRequestError, match=r"input 1 .* check_embedding_ctx_length=False"):
        with_own_ids(foreign, engine, add_special_tokens=None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (r"a\ud83d", r"the lone surrogate \ud83d (byte 13)"),
        (r"\ud83d\ude00\uDE00 b", r"the lone surrogate \uDE00 (byte 24)"),
        (r"\\ud83d \ud83d\ude00\x", "is not valid JSON"),
    ],
)
def test_half_a_character_is_named(router, text, words):
    headers = {"content-type": "application/json"}
    response = router.post("/generate", content=f'{{"inputs": "{text}"}}', headers=headers)
    assert (response.status_code, words in response.json()["error"]) == (400, True)


def test_a_model_that_generates_names_its_routes_in_each_dialects_error(router):
    assert router.get("/info").json()["tasks"] == ["generate"]
    documented = router.get("/api-doc/openapi.json").json()["paths"].keys()
    assert documented >= set(PATHS[Task.GENERATE])
    for path in (path for task in Task if task is not Task.GENERATE for path in PATHS[task]):
        response = router.post(path, json={})
        error = response.json()
        if path in ("/v1/rerank", "/v2/rerank"):
            status, message = 400, error["message"]
        elif path.startswith("/v1/") or path in ("/score", "/classify"):
            status, message = 400, error["error"]["message"]
        else:
            status, message = 422, error["error"]
        assert response.status_code == status
        assert "it serves POST /v1/chat/completions, /v1/completions" in message
        assert path not in documented
