"""Penalties, masks, truncation and Gumbel-max in plain PyTorch: the reference, and the fallback.

The noise is a hash of the row's key, the position and the token id. So it does not depend on
the other rows, nor on how often the request was interrupted.
"""

import hashlib
import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_LOW_32_BITS = 0xFFFFFFFF
_TRUNCATED_AT_ONCE = 128  # bounds the memory of copies
BELOW_ONE = 1 - 2.0**-24  # the largest float32 under 1
NO_MASK = -1


class SamplingInputs(NamedTuple):
    """How to sample each row. All are [rows]."""

    temperatures: Tensor  # float32; 0 is greedy
    keys: Tensor  # int64, from `noise_key`
    positions: Tensor  # int64: where the sampled token will stand


class PenaltySettings(NamedTuple):
    """A row of `penalize`'s table. All zeros change nothing."""

    repetition: float
    share: float  # times a token's share of the text
    frequency: float
    presence: float
    text_start: int  # the first position that counts for `repetition` and `share`
    output_start: int  # and for `frequency` and `presence`


class TruncationSettings(NamedTuple):
    """A row of `truncate`'s table. With a temperature of 0 it changes nothing."""

    temperature: float
    top_k: int = 0  # less than the vocabulary; 0 keeps all
    top_p: float = 1
    min_gap: float = -math.inf  # from the best logit: the temperature times the log of min-p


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


def penalize(
    logits: Tensor, rows: Tensor, lengths: Tensor, history: Tensor, settings: Tensor
) -> None:
    """Penalizes, in place, the tokens that came before.

    logits: [n, vocabulary], contiguous float32. Line i follows `history[rows[i], :lengths[i]]`, and
    has the `PenaltySettings` in `settings[rows[i]]`, which is float32.
    """
    described = zip(logits, rows.tolist(), lengths.tolist(), settings[rows].tolist(), strict=True)
    for scores, row, length, (repetition, share, frequency, presence, text, output) in described:
        if repetition and (repetition != 1 or share):
            tokens, counts = history[row, int(text) : length].unique(return_counts=True)
            old = scores[tokens]
            repeated = torch.where(old < 0, old * repetition, old / repetition)
            scores[tokens] = repeated - counts * (share / length)
        if frequency or presence:
            tokens, counts = history[row, int(output) : length].unique(return_counts=True)
            scores[tokens] = scores[tokens] - counts * frequency - presence


def apply_masks(logits: Tensor, slots: Tensor, masks: Tensor) -> None:
    """Sets to -inf, in place, each logit whose bit in its line's mask is clear.

    logits: [n, vocabulary], contiguous float32. Line i has the mask `masks[slots[i]]`, unless that
    slot is `NO_MASK`. masks: [any, words], contiguous int32, with token 0 in the lowest bit.
    """
    for line, slot in enumerate(slots[: len(logits)].tolist()):
        if slot != NO_MASK:
            octets = ~masks[slot].numpy().view(np.uint8)
            is_clear = np.unpackbits(octets, count=logits.shape[1], bitorder="little").view(bool)
            logits[line].masked_fill_(torch.from_numpy(is_clear), -math.inf)


def truncate(
    logits: Tensor,
    rows: Tensor,
    settings: Tensor,
    find_cutoff: Callable[[Tensor, Tensor, Tensor], Tensor] = cutoff,
) -> None:
    """Applies top-k, then top-p, then min-p, in place. Tokens tied with the last one kept stay.

    logits: [n, vocabulary], contiguous float32. Line i has the `TruncationSettings` in
    `settings[rows[i]]`, which is float32.
    """
    (users,) = settings[rows, 0].nonzero(as_tuple=True)
    for part in users.split(_TRUNCATED_AT_ONCE) if len(users) else ():
        temperatures, counts, masses, gaps = settings[rows[part]].split(1, dim=1)
        scores = logits[part]
        if counts.any():
            lowest = scores.topk(int(counts.max())).values.gather(1, (counts.long() - 1).relu())
            scores.masked_fill_(scores < lowest.where(counts > 0, -math.inf), -math.inf)
        lowest = scores.amax(-1, keepdim=True) + gaps
        if (masses < 1).any():
            by_mass = find_cutoff(scores, (scores / temperatures).log_softmax(-1).exp(), masses)
            lowest = lowest.maximum(by_mass.where(masses < 1, -math.inf))
        logits[part] = scores.masked_fill_(scores < lowest, -math.inf)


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
