"""Tiny seeded encoders, and running them beside transformers."""

from itertools import accumulate

import torch
import transformers

import tiny_tokenizers
from checkpoints import VOCAB_SIZE, randomize
from outrider_shard.models.encoder import EncoderInput

PADDING_ID = 1
_SIZES = {
    "hidden_size": 96,
    "num_attention_heads": 3,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "max_position_embeddings": 200,
}
_EPS = {"layer_norm_eps": 0.01}  # so that a wrong one shows
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
# By model_type.
NATIVE_ENCODERS = {
    "bert": _SIZES | _EPS,
    "roberta": _SIZES | _EPS | {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "xlm-roberta": _SIZES | _EPS | {"type_vocab_size": 1, "hidden_act": "silu"},
    "camembert": _SIZES | _EPS | {"hidden_act": "relu"},
    "distilbert": {
        "dim": 96,
        "n_heads": 3,
        "hidden_dim": 160,
        "n_layers": 2,
        "max_position_embeddings": 200,
    },
    "mpnet": _SIZES | _EPS,
    "modernbert": _SIZES | _WINDOWS | {"local_attention": 20, "norm_eps": 0.01},
    "gemma3_text": {
        **_SIZES,
        **_WINDOWS,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "query_pre_attn_scalar": 300,
        "use_bidirectional_attention": True,
        "sliding_window": 20,
    },
}
_OTHERS = {
    "deberta": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
    | {"position_buckets": 16, "conv_kernel_size": 3},
    "eurobert": {"num_key_value_heads": 3},
    "convbert": {"num_attention_heads": 4},
    "t5": {"d_kv": 32, "d_ff": 160, "decoder_start_token_id": PADDING_ID},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 3}
    | {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64},
    "llama": {"num_key_value_heads": 3},
}


def save_encoder(model_type, folder, auto_class=transformers.AutoModel, **changes):
    """Returns transformers' model. A type that is not listed here gets the usual sizes."""
    settings = NATIVE_ENCODERS.get(model_type) or _SIZES | _OTHERS.get(model_type, {})
    ids = {"pad_token_id": PADDING_ID, "bos_token_id": 0, "eos_token_id": 2}
    if model_type == "modernbert":
        ids |= {"cls_token_id": 0, "sep_token_id": 2}
    if model_type.startswith("deberta"):
        ids |= {"pooler_hidden_size": _SIZES["hidden_size"]}
    settings = settings | ids | {"vocab_size": VOCAB_SIZE, "num_labels": 3} | changes
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = auto_class.from_config(config).eval()
    randomize(model, config, torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), folder)
    return model


def random_texts(lengths, token_types=0):
    """For each its ids and their types. The longer ones hold a padding token, as any text may."""
    generator, texts = torch.Generator().manual_seed(1), []
    for length in lengths:
        ids = torch.randint(3, VOCAB_SIZE, (length,), generator=generator)
        ids[4:5], ids[-1] = PADDING_ID, 2
        texts.append((ids, (torch.arange(length) > length // 3).long() * (token_types > 1)))
    return texts


def encode(model, texts, padding=0):
    """Each text's hidden states from one pass of a `LoadedModel`, padded as in a graph."""
    lengths = [len(ids) for ids, _ in texts]
    ids, types = zip(*texts, strict=True)
    zeros = torch.zeros(padding, dtype=torch.long)
    columns = [torch.cat([*parts, zeros]) for parts in (ids, map(torch.arange, lengths), types)]
    starts = torch.tensor([*accumulate([0, *lengths, *[0] * padding])])
    hidden = model.decoder.encode(EncoderInput(*(x.to(model.device) for x in (*columns, starts))))
    return hidden[: sum(lengths)].split(lengths)


def classify(model, texts):
    pooling = model.decoder.head_pooling
    by_mode = {"cls": lambda x: x[0], "mean": lambda x: x.mean(0), "lasttoken": lambda x: x[-1]}
    return model.decoder.head(torch.stack([*map(by_mode[pooling], encode(model, texts))]))


@torch.no_grad()
def one_by_one(reference, texts):
    """transformers' hidden states, or a classifier's logits."""
    results = []
    for ids, types in texts:
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs |= {"token_type_ids": types} if types.any() else {}
        batch = {name: one[None].to(reference.device) for name, one in inputs.items()}
        results.append(reference(**batch)[0][0].float().cpu())
    return results
