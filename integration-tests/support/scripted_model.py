"""A tiny GPT-2 that writes given texts, so that no trained weights are needed to test a format.

Its layers and token embeddings are zero, and the embedding of each position points at the token
that is to follow. So the length of the prompt alone decides what it writes: a test chooses a
script by filling its prompt with `PADDING` up to that script's start.
"""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GPT2Config, GPT2LMHeadModel

PADDING = "·"  # one token, which merges with no neighbour
_FIRST_START = 3072  # above any prompt without padding
_LEARNED_TOKENS, _VOCAB_SIZE, _WIDTH = 400, 512, 64


def train_tokenizer(corpus, special_tokens, plain_tokens):
    """Byte-level BPE, small enough that names and values are split over several tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_LEARNED_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.add_tokens([*plain_tokens, PADDING])
    return tokenizer


def save_model(folder, scripts):
    """Saves the weights for `scripts`, lists of token ids by name. Returns each one's start."""
    text, starts = [0] * _FIRST_START, {}
    for name, token_ids in scripts.items():
        starts[name] = len(text)
        text += token_ids
    text += [0] * 1024  # room for a turn that follows the last script
    config = GPT2Config(
        vocab_size=_VOCAB_SIZE,
        n_positions=len(text),
        n_embd=_WIDTH,
        n_layer=1,
        n_head=1,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = GPT2LMHeadModel(config).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    # Random directions are so far apart that the right token wins at any usual temperature.
    directions = torch.randn(_VOCAB_SIZE, _WIDTH, generator=torch.Generator().manual_seed(0))
    directions = torch.nn.functional.layer_norm(directions, [_WIDTH])
    model.transformer.wpe.weight[:-1] = directions[text[1:]]
    model.transformer.ln_f.weight.fill_(4)
    model.lm_head.weight.copy_(directions)
    model.save_pretrained(folder)
    return starts


def save_tokenizer(folder, tokenizer, template, end_tokens):
    """Beside `save_model`'s files, or in a folder of its own for a router."""
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "TokenizersBackend",
        "bos_token": "<s>",
        "eos_token": end_tokens[0],
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    end_ids = [tokenizer.token_to_id(token) for token in end_tokens]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids}))
