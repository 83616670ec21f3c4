"""An embedder, a reranker and a classifier, for the tests of their routes."""

import json

import torch
from transformers import LlamaConfig, LlamaForSequenceClassification

import tiny_tokenizers
from outrider_shard.loader.download import fetch_model

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LABELS = ["calm", "<b>rough</b>", "unknown"]
PROMPTS = {"query": "query: ", "document": "passage: "}
KEY = "Secret"  # the reranker's


def link_embedder(folder):
    """EMBEDDER, with PROMPTS. Neither is its default."""
    settings = "config_sentence_transformers.json"
    for path in fetch_model(EMBEDDER, None, with_weights=True).folder.iterdir():
        if path.name != settings:
            (folder / path.name).symlink_to(path)
    (folder / settings).write_text(json.dumps({"prompts": PROMPTS}))
    return folder


def save_classifier(folder):
    """A decoder, so that it has a chat template."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=128,
        initializer_range=0.2,
        pad_token_id=511,
        id2label=dict(enumerate(LABELS)),
    )
    LlamaForSequenceClassification(config).save_pretrained(folder)
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), folder)
    return folder
