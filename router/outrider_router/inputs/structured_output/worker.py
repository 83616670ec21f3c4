"""A process that compiles grammars, to see whether they can be.

It reads messages, each a line with its length and then its bytes: a `GrammarVocabulary`, then
grammars. It answers each with one line of JSON: the error, or an empty string.
"""

import json
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from outrider_proto import generate_pb2 as pb

_STACK_BYTES = 2 << 20  # no more than a shard's threads have, so an overflow happens here first


def _read() -> bytes | None:
    length = sys.stdin.buffer.readline()
    return sys.stdin.buffer.read(int(length)) if length else None


def _serve() -> None:
    vocabulary = pb.GrammarVocabulary.FromString(_read() or b"")
    tokenizer = LLTokenizer(
        vocabulary.tokenizer_json, vocabulary.vocab_size, list(vocabulary.eos_token_ids)
    )
    print('""', flush=True)
    while (grammar := _read()) is not None:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, grammar.decode(), log_level=0, limits=limits)
        matcher.compute_bitmask()
        error = matcher.get_error().removesuffix("<non-verbose/>").strip()
        print(json.dumps(error[:1000].replace("NoExtensionBias", "no text fits it")), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
