"""Checks a request against the model, and tokenizes it into what is safe to give a shard."""

import hashlib
import secrets
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import msgspec
import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.encoder_inputs import encoder_input_for
from outrider_router.inputs.generate_request import GenerateRequest, Prompt
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.message_ends import find_message_ends
from outrider_router.inputs.prompt_tokens import encode_prompt
from outrider_router.inputs.token_cache import TokenCache
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.kv_cache.checkpoints import MessageEnds
from outrider_router.kv_cache.radix_tree import TokenIds, pack
from outrider_router.scheduler.request import EncoderPrompt, MediaSpan, PackedSequences
from outrider_router.shard_client.limits import Limits

_MAX_BAD_WORD_TOKENS = 4096
_QUICK_IDS, _QUICK_OUTPUTS = 2048, 8


class TokenizedPrompt(msgspec.Struct):
    """One prompt of an `EngineRequest`."""

    prompt_ids: TokenIds
    media: Sequence[MediaSpan]
    max_new_tokens: int
    samplings: list[pb.Sampling]  # one for each choice
    message_ends: MessageEnds = MessageEnds()
    encoder_input: EncoderPrompt | None = None
    sequences: PackedSequences | None = None  # as in `Request`, as is the next
    unpooled_tokens: int = 0

    @property
    def decoder_ids(self) -> TokenIds:
        return _decoder_ids(self.prompt_ids, self.encoder_input)


class EngineRequest(msgspec.Struct):
    """A `GenerateRequest` after tokenizing: the message for the engine core, in any process."""

    prompts: list[TokenizedPrompt]
    end_ids: frozenset[int]  # EOS and stop tokens
    cache_scope: bytes
    priority: int
    score_prompt: bool  # only a prompt's first choice is given the logprobs
    adapter: str | None = None
    group: tuple[int, int] = (0, 0)  # shared by the requests that are queued as one client's
    traceparent: str = ""


def is_quick_to_validate(request: GenerateRequest) -> bool:
    """Whether it has no text and few ids, so that handing it to a thread would cost more."""
    sampling, size = request.sampling, len(request.stop_token_ids)
    if request.audio or request.bad_words or request.thinking_budget or sampling.HasField("dry"):
        return False
    for prompt in request.prompts:
        if not isinstance(prompt, list):
            return False
        size += len(prompt)
    outputs = len(request.prompts) * request.choices
    return outputs <= _QUICK_OUTPUTS and size + sampling.ByteSize() <= _QUICK_IDS


def validate(
    request: GenerateRequest,
    prompts: Sequence[Prompt | MultimodalPrompt],
    tokenizer: ModelTokenizer,
    limits: Limits,
    token_cache: TokenCache | None = None,
) -> EngineRequest:
    """`prompts` are the request's, with their images expanded. This may take long."""
    if request.score_prompt and limits.is_encoder_decoder:
        raise InvalidRequestError("an encoder-decoder model has no logprobs for its prompt")
    _check_ids("logit_bias", request.sampling.logit_bias, limits)
    _check_ids("stop_token_ids", request.stop_token_ids, limits)
    _check_ids("logprob_token_ids", request.sampling.logprob_token_ids, limits)
    _check_ids("allowed_token_ids", request.sampling.allowed_token_ids, limits)
    eos_ids = () if request.ignore_eos else tokenizer.eos_ids
    end_ids = frozenset(i for i in (*eos_ids, *request.stop_token_ids) if i < limits.vocab_size)
    sampling = pb.Sampling()
    sampling.CopyFrom(request.sampling)
    if sampling.min_tokens:
        sampling.end_token_ids.extend(end_ids)
    sampling.banned_sequences.extend(_banned_sequences(request.bad_words, tokenizer, limits))
    if sampling.HasField("dry"):
        breakers = tokenizer.vocabulary.ids_containing(tuple(request.dry_breakers))
        sampling.dry.breaker_ids.extend(i for i in breakers if i < limits.vocab_size)
    budget = request.thinking_budget
    if budget and budget.max_tokens < (request.max_new_tokens or limits.max_total_tokens):
        sampling.thinking_budget.CopyFrom(budget.tokenized(tokenizer))
        _check_ids("the end of reasoning", sampling.thinking_budget.forced_ids, limits)
    scope = cache_scope(request.cache_salt)

    marker_ids = tokenizer.first_ids(request.reasoning_start, 1) if request.reasoning_start else []
    reasoning_start_id = next(iter(marker_ids), None)

    tokenized = []
    clips: Sequence[bytes | None] = request.audio or (None,) * len(prompts)
    for prompt, clip in zip(prompts, clips, strict=True):
        plain = prompt.prompt if isinstance(prompt, MultimodalPrompt) else prompt
        cached = (
            partial(token_cache.ids_within, scope=_text_scope(request, prompt))
            if token_cache and not isinstance(plain, list)
            else None
        )
        token_ids = packed_ids(encode_prompt(plain, request, tokenizer, limits, cached), limits)
        media: Sequence[MediaSpan] = ()
        if isinstance(prompt, MultimodalPrompt):
            prompt.check_length(len(token_ids), limits.max_batch_prefill_tokens)
            media = prompt.spans(token_ids, request.truncation_side)
        encoder_input = encoder_input_for(token_ids, clip, limits.encoder)
        row_ids = _decoder_ids(token_ids, encoder_input)
        new_tokens = _new_tokens(request, len(token_ids), len(row_ids), limits)
        samplings = list(_seeded(sampling, request))
        ends = find_message_ends(row_ids, tokenizer.eos_ids, reasoning_start_id)
        tokenized.append(
            TokenizedPrompt(token_ids, media, new_tokens, samplings, ends, encoder_input)
        )
    return EngineRequest(tokenized, end_ids, scope, request.priority, request.score_prompt)


def _decoder_ids(prompt_ids: TokenIds, encoder_input: EncoderPrompt | None) -> TokenIds:
    if encoder_input is None or not encoder_input.decoder_start_ids:
        return prompt_ids
    return pack(encoder_input.decoder_start_ids)


def _text_scope(request: GenerateRequest, prompt: Prompt | MultimodalPrompt) -> bytes:
    """Whatever else keeps equal texts apart in the prefix cache. `model` may name an adapter."""
    media = prompt.items if isinstance(prompt, MultimodalPrompt) else ()
    parts = (request.cache_salt, request.model, request.adapter_id, [i.digest for i in media])
    return hashlib.sha256(repr(parts).encode()).digest()


def cache_scope(salt: str | None) -> bytes:
    return b"" if salt is None else hashlib.sha256(salt.encode()).digest()


def packed_ids(token_ids: Sequence[int], limits: Limits, field: str = "the prompt") -> TokenIds:
    try:
        packed = pack(token_ids)
    except OverflowError:  # an id is negative or huge
        _check_ids(field, token_ids, limits)
        raise
    _check_ids(field, [int(np.asarray(packed).max())], limits)
    return packed


def _banned_sequences(
    bad_words: Sequence[str], tokenizer: ModelTokenizer, limits: Limits
) -> list[pb.TokenIds]:
    """Each word's tokens, as it starts a text and as it follows a space."""
    sequences: set[tuple[int, ...]] = set()
    token_count = 0
    for index, word in enumerate(bad_words):
        bare = word.lstrip() or word
        forms = {tuple(tokenizer.encode(t, add_special_tokens=False)) for t in (bare, f" {bare}")}
        if not (forms := forms - {()}):
            raise InvalidRequestError(f"bad_words.{index} has no tokens")
        if (token_count := token_count + sum(map(len, forms))) > _MAX_BAD_WORD_TOKENS:
            raise InvalidRequestError(f"bad_words has over {_MAX_BAD_WORD_TOKENS} tokens in all")
        sequences |= forms
    # The model cannot write a token that only the tokenizer has.
    return [pb.TokenIds(ids=ids) for ids in sorted(sequences) if max(ids) < limits.vocab_size]


def _seeded(sampling: pb.Sampling, request: GenerateRequest) -> Iterator[pb.Sampling]:
    """The seed is fixed here, so that a request that is resumed samples with the same noise."""
    for index in range(request.choices):
        seeded = pb.Sampling()
        seeded.CopyFrom(sampling)
        if seeded.temperature and request.seed is None:
            seeded.seed = secrets.randbits(64)
        elif seeded.temperature and request.seed is not None:
            seeded.seed, seeded.choice_index = request.seed % 2**64, index
        yield seeded


def _new_tokens(
    request: GenerateRequest, prompt_tokens: int, decoder_tokens: int, limits: Limits
) -> int:
    room = limits.max_total_tokens - prompt_tokens
    if request.required_new_tokens > room:
        raise InvalidRequestError(
            f"the prompt's {prompt_tokens} tokens and {request.max_new_tokens} new ones exceed "
            f"the limit of {limits.max_total_tokens} tokens in total"
        )
    if limits.encoder:
        room = min(room, limits.encoder.max_decoder_tokens - decoder_tokens)
        if request.required_new_tokens > room:
            raise InvalidRequestError(
                f"{request.required_new_tokens} new tokens exceed the decoder's limit of {room}"
            )
    new_tokens = min(request.max_new_tokens or room, room)
    if request.sampling.min_tokens > new_tokens:
        raise InvalidRequestError(f"min_tokens must be at most the output's limit of {new_tokens}")
    return new_tokens


def _check_ids(field: str, token_ids: Collection[int], limits: Limits) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < limits.vocab_size:
            raise InvalidRequestError(
                f"{field} has the token id {token_id}, "
                f"and the model's are 0 to {limits.vocab_size - 1}"
            )
