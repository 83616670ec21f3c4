"""An embedder, a reranker and a classifier, for the tests of their routes."""

import torch
from transformers import LlamaConfig, LlamaForSequenceClassification

import tiny_tokenizers

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LABELS = ["calm", "<b>rough</b>", "unknown"]
KEY = "Secret"  # the reranker's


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
