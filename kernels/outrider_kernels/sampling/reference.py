"""Gumbel-max sampling in plain PyTorch: the reference, and the fallback.

The noise is a hash of the row's key, the position and the token id. So it does not depend on
the other rows, nor on how often the request was interrupted.
"""

import hashlib
import struct
from typing import NamedTuple

import torch
from torch import Tensor

_LOW_32_BITS = 0xFFFFFFFF
BELOW_ONE = 1 - 2.0**-24  # the largest float32 under 1


class SamplingInputs(NamedTuple):
    """How to sample each row. All are [rows]."""

    temperatures: Tensor  # float32; 0 is greedy
    keys: Tensor  # int64, from `noise_key`
    positions: Tensor  # int64: where the sampled token will stand


def noise_key(seed: int, choice_index: int) -> int:
    """A signed 64-bit key, unrelated to those of nearby seeds and choices."""
    digest = hashlib.blake2b(struct.pack("<QI", seed, choice_index), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def sample(logits: Tensor, inputs: SamplingInputs) -> tuple[Tensor, Tensor]:
    """Each row's token, and its logprob in the distribution that it was drawn from.

    A row with NaN logits gets some valid token and a NaN logprob.
    """
    noisy = inputs.temperatures > 0
    scores = logits.float() / torch.where(noisy, inputs.temperatures, 1.0)[:, None]
    logprobs = scores.log_softmax(-1)
    if noisy.any():
        scores[noisy] += gumbel_noise(inputs.keys[noisy], inputs.positions[noisy], scores.shape[1])
    tokens = scores.argmax(-1)
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


def cutoff(scores: Tensor, weights: Tensor, limits: Tensor) -> Tensor:
    """The score at which a row's weights, summed from the highest score down, reach its limit.

    scores, weights: [rows, vocabulary] in float32. limits, and the result: [rows, 1].
    If they never do, the result is at most the row's lowest score.
    """
    ranked, order = scores.sort(descending=True)
    short = weights.gather(1, order).cumsum(-1)[:, :-1] < limits
    return ranked.gather(1, short.sum(-1, keepdim=True))


def gumbel_noise(keys: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[rows, vocab_size] in float32."""
    first = _mix((keys & _LOW_32_BITS) ^ _mix(positions))[:, None]
    second = _mix((keys >> 32 & _LOW_32_BITS)[:, None] ^ first)
    token_ids = torch.arange(vocab_size, device=keys.device)
    return gumbel_from_bits(_mix(_mix(token_ids ^ first) ^ second))


def gumbel_from_bits(bits: Tensor) -> Tensor:
    """Finite noise for every 32-bit value."""
    # Small values give the large noise that lets a rare token win, so they keep all their
    # precision. Large ones can round to 1, which would make the noise infinite.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=BELOW_ONE)
    return -torch.log(-torch.log1p(-uniform))


def _mix(x: Tensor) -> Tensor:
    """A permutation of 32-bit values, held in int64."""
    x = (x ^ x >> 16) * 0x21F0AAAD & _LOW_32_BITS
    x = (x ^ x >> 15) * 0x735A2D97 & _LOW_32_BITS
    return x ^ x >> 15
