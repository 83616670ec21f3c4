"""Logits processors that add a bias to given tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import FINITE_MIN_LOGIT, LogitsProcessor, SampledRows

_WATERMARK_KEY = 15485863


class _BiasRow(NamedTuple):
    token_ids: list[int]
    biases: list[float]
    until_length: float


class _Bias(LogitsProcessor[_BiasRow]):
    def __call__(self, logits: Tensor, states: Sequence[_BiasRow], rows: SampledRows) -> Tensor:
        at, biases = [], []
        for index, (state, length) in enumerate(zip(states, rows.lengths, strict=True)):
            if length < state.until_length:
                at.append(np.array(state.token_ids, np.int64) + index * logits.shape[1])
                biases += state.biases
        if at:
            added = upload(np.array(biases, np.float32), rows.device)
            logits.view(-1).index_add_(0, upload(np.concatenate(at), rows.device), added)
        return logits


class LogitBias(_Bias):
    """Adds a request's `logit_bias`."""

    def new_state(self, new: pb.NewRow) -> _BiasRow | None:
        biases = dict(new.sampling.logit_bias)
        return _BiasRow(list(biases), list(biases.values()), np.inf) if biases else None


class MinTokens(_Bias):
    """Suppresses the end tokens until the output has `min_tokens`."""

    def new_state(self, new: pb.NewRow) -> _BiasRow | None:
        if not new.sampling.min_tokens:
            return None
        ends = list(new.sampling.end_token_ids)
        return _BiasRow(
            ends, [FINITE_MIN_LOGIT] * len(ends), new.prompt_tokens + new.sampling.min_tokens
        )


class Watermark(LogitsProcessor[tuple[float, float]]):
    """Favours a share of the vocabulary, drawn from the last token.

    Detectors repeat torch's permutation for that seed, so each row takes a call of its own.
    """

    reads_last_tokens = True

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def new_state(self, new: pb.NewRow) -> tuple[float, float] | None:
        params = new.sampling.watermark
        return (params.gamma, params.delta) if new.sampling.HasField("watermark") else None

    def __call__(
        self, logits: Tensor, states: Sequence[tuple[float, float]], rows: SampledRows
    ) -> Tensor:
        for row, (gamma, delta), last in zip(logits, states, rows.last_tokens(), strict=True):
            self._generator.manual_seed(_WATERMARK_KEY * last)
            order = torch.randperm(len(row), generator=self._generator, device=rows.device)
            row[order[: int(gamma * len(row))]] += delta
        return logits
