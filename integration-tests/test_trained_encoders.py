"""Trained encoders through the real server, against sentence-transformers."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pooling_engines import pooling
from servers import ROOT, launched

pytestmark = pytest.mark.slow

_STORY = "The harbour froze early that winter, and the boats stayed at their moorings until March. "
TEXTS = [
    "How many people live in Berlin?",
    "Berlin has about 3.7 million inhabitants.",
    "a",
    "  Ünïcödé, 北京, emoji 🙂 and\ttabs\n",
    "A text may hold [PAD], <pad>, [SEP] and </s> like any other word.",
    "A dull, lifeless film that I wish I had never seen.",
    "What a wonderful, moving story!",
    _STORY * 2,
    _STORY * 11,
]
TOO_LONG = _STORY * 40


def alone_and_together(client, path, body_of):
    """Each text's result: in one request, and in requests of their own that arrive at once."""
    with ThreadPoolExecutor(len(TEXTS)) as threads:
        separate = list(threads.map(lambda text: client.ok(path, **body_of([text]))[0], TEXTS))
    return client.ok(path, **body_of(TEXTS)), separate


@pytest.mark.parametrize(
    "model_id",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_an_embedder_matches_whatever_is_in_the_batch(model_id):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(model_id, device="cpu")
    expected = reference.encode([*TEXTS, TOO_LONG], batch_size=1, normalize_embeddings=True)
    with launched(model_id) as client:
        assert client.get("/info").json()["tier"] == "native"
        truncated = client.ok("/embed", inputs=[TOO_LONG], truncate=True)
        for vectors in alone_and_together(client, "/embed", lambda texts: {"inputs": texts}):
            found = np.array(vectors + truncated)
            assert (found * expected).sum(1).min() >= 0.9999
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


def test_a_reranker_matches_whatever_is_in_the_batch():
    from sentence_transformers import CrossEncoder

    model_id, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is the population of Berlin?"
    expected = CrossEncoder(model_id, device="cpu").predict([(query, text) for text in TEXTS])
    with launched(model_id) as client:
        ranked, separate = alone_and_together(
            client, "/rerank", lambda texts: {"query": query, "texts": texts, "raw_scores": True}
        )
    assert ranked[0]["index"] == 1
    for ranks in (sorted(ranked, key=lambda rank: rank["index"]), separate):
        np.testing.assert_allclose([rank["score"] for rank in ranks], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", ["bert-base", "qwen3-embedding-0.6b"])
def test_an_embedders_shape_is_served_without_weights(tmp_path, shape):
    subprocess.run([sys.executable, ROOT / "benchmarks/make_shape.py", shape, tmp_path], check=True)
    config = json.loads((tmp_path / "config.json").read_text())
    small = {"num_hidden_layers": 1, "hidden_size": 192, "intermediate_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | small))
    with pooling(tmp_path, load_format="dummy", max_total_tokens=512) as pool:
        vectors = pool(TEXTS).values
    assert vectors.shape == (len(TEXTS), 192)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-3)
