"""Random texts that a grammar allows, and whether it allows a given one."""

import json
import random
from functools import cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer

import tiny_tokenizers
from outrider_router.inputs.structured_output.grammar import serialize_grammar


@cache
def _tokenizers():
    tokenizer = tiny_tokenizers.byte_level()
    guided = LLTokenizer(tokenizer.to_str(), None, tiny_tokenizers.EOS)
    texts = [guided.decode_bytes([token]) for token in range(guided.vocab_size)]
    # Walks should end, and try structure more than they try letters.
    weights = np.array([30 if text in b'"]},' else 4 if text in b"[{.-0" else 1 for text in texts])
    return tokenizer, guided, weights * np.array([0.1 if t.isspace() else 1 for t in texts])


class Walker:
    """Explores the grammar of one part."""

    def __init__(self, part):
        self._tokenizer, self._guided, self._weights = _tokenizers()
        self._matcher = LLMatcher(self._guided, serialize_grammar(part), log_level=0)
        assert not self._matcher.is_error(), self._matcher.get_error()

    def accepts(self, value):
        text = json.dumps(value, ensure_ascii=False)
        matcher = self._matcher.deep_copy()
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def values(self, count):
        """Of the walks that end within 400 tokens."""
        texts = (self._walk(random.Random(seed)) for seed in range(count))
        return [json.loads(text) for text in texts if text is not None]

    def _walk(self, draw):
        matcher, tokens = self._matcher.deep_copy(), []
        while len(tokens) < 400:
            (allowed,) = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()
            assert not matcher.is_error(), matcher.get_error()
            if matcher.is_accepting() and draw.random() < 0.3:
                return self._guided.decode_bytes(tokens)
            ends = self._weights[allowed].cumsum()
            token = int(allowed[ends.searchsorted(draw.random() * ends[-1])])
            if token == tiny_tokenizers.EOS:
                return self._guided.decode_bytes(tokens)
            assert matcher.consume_token(token), matcher.get_error()
            tokens.append(token)
        return None
