"""Checks a query against the model, and turns it into what is safe to give a shard."""

import hashlib
import secrets
from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.generate_request import GenerateRequest, Prompt
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.prompt_tokens import encode_prompt
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.scheduler.request import ImageSpan
from outrider_router.shard_client.limits import Limits

_MAX_BAD_WORD_TOKENS = 4096


@dataclass(frozen=True)
class Choice:
    """One output to generate."""

    prompt_ids: list[int]
    max_new_tokens: int
    sampling: pb.Sampling
    end_ids: Set[int]
    cache_scope: bytes
    images: Sequence[ImageSpan] = ()


def validate(
    query: GenerateRequest,
    prompts: Sequence[Prompt | MultimodalPrompt],
    tokenizer: ModelTokenizer,
    limits: Limits,
) -> list[Choice]:
    """Each prompt's choices in turn. `prompts` are the query's. This may take long."""
    if query.score_prompt and limits.is_encoder_decoder:
        raise InvalidRequestError("an encoder-decoder model has no logprobs for its prompt")
    _check_ids("logit_bias", query.sampling.logit_bias, limits)
    _check_ids("stop_token_ids", query.stop_token_ids, limits)
    _check_ids("logprob_token_ids", query.sampling.logprob_token_ids, limits)
    _check_ids("allowed_token_ids", query.sampling.allowed_token_ids, limits)
    eos_ids = () if query.ignore_eos else tokenizer.eos_ids
    end_ids = {i for i in (*eos_ids, *query.stop_token_ids) if i < limits.vocab_size}
    sampling = pb.Sampling()
    sampling.CopyFrom(query.sampling)
    if sampling.min_tokens:
        sampling.end_token_ids.extend(end_ids)
    sampling.banned_sequences.extend(_banned_sequences(query.bad_words, tokenizer, limits))
    if sampling.HasField("dry"):
        breakers = tokenizer.vocabulary.ids_containing(tuple(query.dry_breakers))
        sampling.dry.breaker_ids.extend(i for i in breakers if i < limits.vocab_size)
    scope = b"" if query.cache_salt is None else hashlib.sha256(query.cache_salt.encode()).digest()

    choices = []
    for prompt in prompts:
        plain = prompt.prompt if isinstance(prompt, MultimodalPrompt) else prompt
        token_ids = encode_prompt(plain, query, tokenizer, limits)
        _check_ids("the prompt", token_ids, limits)
        images = (
            prompt.spans(token_ids, query.truncation_side)
            if isinstance(prompt, MultimodalPrompt)
            else ()
        )
        new_tokens = _new_tokens(query, len(token_ids), limits)
        choices += [
            Choice(token_ids, new_tokens, s, end_ids, scope, images)
            for s in _seeded(sampling, query)
        ]
    return choices


def _banned_sequences(
    bad_words: Sequence[str], tokenizer: ModelTokenizer, limits: Limits
) -> list[pb.TokenIds]:
    """Each word's tokens, as it starts a text and as it follows a space."""
    sequences: set[tuple[int, ...]] = set()
    token_count = 0
    for index, word in enumerate(bad_words):
        bare = word.lstrip() or word
        own = {tuple(tokenizer.encode(t, add_special_tokens=False)) for t in (bare, f" {bare}")}
        if not (own := own - {()}):
            raise InvalidRequestError(f"bad_words.{index} has no tokens")
        if (token_count := token_count + sum(map(len, own))) > _MAX_BAD_WORD_TOKENS:
            raise InvalidRequestError(f"bad_words has over {_MAX_BAD_WORD_TOKENS} tokens in all")
        sequences |= own
    # The model cannot write a token that only the tokenizer has.
    return [pb.TokenIds(ids=ids) for ids in sorted(sequences) if max(ids) < limits.vocab_size]


def _seeded(sampling: pb.Sampling, query: GenerateRequest) -> Iterator[pb.Sampling]:
    """The seed is fixed here, so that a request that is resumed draws the same noise."""
    for index in range(query.choices):
        own = pb.Sampling()
        own.CopyFrom(sampling)
        if own.temperature and query.seed is None:
            own.seed = secrets.randbits(64)
        elif own.temperature and query.seed is not None:
            own.seed, own.choice_index = query.seed % 2**64, index
        yield own


def _new_tokens(query: GenerateRequest, prompt_tokens: int, limits: Limits) -> int:
    room = limits.max_total_tokens - prompt_tokens
    if query.required_new_tokens > room:
        raise InvalidRequestError(
            f"the prompt's {prompt_tokens} tokens and {query.max_new_tokens} new ones exceed "
            f"the limit of {limits.max_total_tokens} tokens in total"
        )
    new_tokens = min(query.max_new_tokens or room, room)
    if query.sampling.min_tokens > new_tokens:
        raise InvalidRequestError(f"min_tokens must be at most the output's limit of {new_tokens}")
    return new_tokens


def _check_ids(field: str, token_ids: Collection[int], limits: Limits) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < limits.vocab_size:
            raise InvalidRequestError(
                f"{field} has the token id {token_id}, "
                f"and the model's are 0 to {limits.vocab_size - 1}"
            )
