"""Splits a prompt of an encoder-decoder into the encoder's input and the decoder's prompt."""

import hashlib

import numpy as np

from outrider_router.errors import InvalidRequestError
from outrider_router.kv_cache.radix_tree import TokenIds
from outrider_router.scheduler.request import EncoderPrompt
from outrider_router.shard_client.limits import EncoderLimits

_SAMPLE_BYTES = 2


def encoder_input_for(
    token_ids: TokenIds, clip: bytes | None, limits: EncoderLimits | None
) -> EncoderPrompt | None:
    """With a clip the ids are the decoder's prompt, and otherwise they go to the encoder."""
    takes_audio = limits is not None and limits.audio_samples > 0
    if clip is not None and not takes_audio:
        raise InvalidRequestError("the model takes no audio")
    if limits is None:
        return None
    if clip is not None:
        samples, odd = divmod(len(clip), _SAMPLE_BYTES)
        if odd or samples > limits.audio_samples:
            raise InvalidRequestError(
                f"a clip has {len(clip)} bytes, and must be at most {limits.audio_samples} "
                "samples of 16 bits"
            )
        return EncoderPrompt(clip, hashlib.sha256(clip).digest(), limits.audio_tokens)
    if takes_audio:
        raise InvalidRequestError("the model takes audio, and the request has none")
    content = np.asarray(token_ids).astype("<u4").tobytes()
    digest = hashlib.sha256(content).digest()
    return EncoderPrompt(content, digest, len(token_ids), limits.decoder_start_ids)
