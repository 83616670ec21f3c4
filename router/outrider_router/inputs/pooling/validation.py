"""Checks a pooling request against the model, and packs its tokens for the scheduler."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.pooling.request import PoolingRequest
from outrider_router.inputs.pooling.tokenizing import InputTokenizer, TokenizedInput
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.validation import (
    EngineRequest,
    TokenizedPrompt,
    cache_scope,
    packed_ids,
)
from outrider_router.scheduler.request import PackedSequences
from outrider_router.shard_client.limits import Limits

# An encoder's inputs are scheduled in parts of up to this share of a step. Smaller ones would cost
# the router more, and larger ones leave more of a step empty.
_PARTS_PER_STEP = 8
_QUICK_CHARACTERS, _QUICK_INPUTS = 512, 4
_NO_SAMPLING = [pb.Sampling()]


class PoolingMessage(NamedTuple):
    """A tokenized request. Each of the message's prompts has one input, or for an encoder some."""

    message: EngineRequest
    token_counts: list[int]


def is_quick_to_tokenize(request: PoolingRequest, info: pb.PoolingInfo) -> bool:
    """Whether handing it to a thread would cost more."""
    if len(request.inputs) > _QUICK_INPUTS or info.uses_chat_template:
        return False
    return request.characters + len(request.prompt or "") <= _QUICK_CHARACTERS


def validate_pooling(
    request: PoolingRequest, tokenizer: ModelTokenizer, info: pb.PoolingInfo, limits: Limits
) -> PoolingMessage:
    """This may take long."""
    if not request.inputs:
        raise InvalidRequestError("there are no inputs")
    prompts, counts = [], []
    inputs = InputTokenizer(request, tokenizer, info, limits.max_input_tokens)
    part_tokens = limits.max_batch_prefill_tokens // _PARTS_PER_STEP if info.is_encoder else 0
    for part in _parts(inputs, part_tokens):
        counts += [len(one.ids) for one in part]
        prompts.append(
            _for_encoder(part, limits) if info.is_encoder else _for_decoder(part[0], info, limits)
        )
    scope = cache_scope(request.cache_salt)
    return PoolingMessage(
        EngineRequest(prompts, frozenset(), scope, request.priority, False), counts
    )


def _parts(inputs: InputTokenizer, max_tokens: int) -> Iterator[list[TokenizedInput]]:
    part: list[TokenizedInput] = []
    tokens = 0
    for one in inputs:
        if part and tokens + len(one.ids) > max_tokens:
            yield part
            part, tokens = [], 0
        part.append(one)
        tokens += len(one.ids)
    yield part


def _for_encoder(part: Sequence[TokenizedInput], limits: Limits) -> TokenizedPrompt:
    ids: list[int] = []
    for one in part:
        ids += one.ids
    has_types = any(one.types for one in part)
    sequences = PackedSequences(
        np.array([len(one.ids) for one in part], "<i4").tobytes(),
        np.array([one.unpooled_tokens for one in part], "<i4").tobytes(),
        b"".join([one.types or bytes(len(one.ids)) for one in part]) if has_types else b"",
        tuple((index, one.image) for index, one in enumerate(part) if one.image),
    )
    return TokenizedPrompt(
        packed_ids(ids, limits, "an input"), (), 0, _NO_SAMPLING, sequences=sequences
    )


def _for_decoder(one: TokenizedInput, info: pb.PoolingInfo, limits: Limits) -> TokenizedPrompt:
    ids = packed_ids(one.ids, limits, "an input")
    while info.HasField("pad_token_id") and len(ids) > 1 and ids[-1] == info.pad_token_id:
        ids.pop()
    return TokenizedPrompt(ids, (), 0, _NO_SAMPLING, unpooled_tokens=one.unpooled_tokens)
