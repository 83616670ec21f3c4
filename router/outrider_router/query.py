"""A request in its one internal form, whichever dialect it came in."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from outrider_proto import generate_pb2 as pb

# Logits are divided by the temperature in float32. Beyond these they would overflow, and the
# choice is already as good as greedy, or uniform.
_GREEDY_BELOW = 1e-5
_UNIFORM_ABOVE = 1e9
_MAX_TOP_K = 2**32 - 1


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]


Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class Query:
    prompt: Prompt
    sampling: pb.Sampling
    max_new_tokens: int | None = None  # it also ends where the context does
    required_new_tokens: int = 1  # it is refused unless this many fit after the prompt
    stops: Sequence[str] = ()
    keep_stop: bool = False
    ignore_eos: bool = False


def resolve_sampling(
    temperature: float, top_k: int | None, top_p: float | None, seed: int | None
) -> pb.Sampling:
    """The seed is fixed here, so that a request that is resumed draws the same noise."""
    if temperature < _GREEDY_BELOW:
        return pb.Sampling()
    return pb.Sampling(
        temperature=min(temperature, _UNIFORM_ABOVE),
        top_k=None if top_k is None else min(top_k, _MAX_TOP_K),
        top_p=top_p,
        seed=secrets.randbits(64) if seed is None else seed % 2**64,
    )
