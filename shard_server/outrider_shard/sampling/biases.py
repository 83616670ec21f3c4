"""Logits processors that add a bias to given tokens."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import Ints
from outrider_shard.sampling.base import FINITE_MIN_LOGIT, LogitsProcessor, SampledLines

_WATERMARK_KEY = 15485863


class _BiasRow(NamedTuple):
    token_ids: Ints
    biases: npt.NDArray[np.float32]
    until_length: int


class _Bias(LogitsProcessor[_BiasRow]):
    def __call__(self, logits: Tensor, states: Sequence[_BiasRow], lines: SampledLines) -> Tensor:
        token_ids, biases, until_lengths = zip(*states, strict=True)
        owners = np.arange(len(states)).repeat(list(map(len, token_ids)))
        columns = (owners, owners * logits.shape[1] + np.concatenate(token_ids))
        line, at, until = upload(np.stack([*columns, np.take(until_lengths, owners)]), lines.device)
        added = upload(np.concatenate(biases), lines.device) * (lines.lengths[line] < until)
        logits.view(-1).index_add_(0, at, added)
        return logits


class LogitBias(_Bias):
    """Adds a request's `logit_bias`."""

    def new_state(self, new: pb.NewRow) -> _BiasRow | None:
        if not (biases := dict(new.sampling.logit_bias)):
            return None
        values = np.fromiter(biases.values(), np.float32)
        return _BiasRow(np.fromiter(biases, np.int64), values, sys.maxsize)


class MinTokens(_Bias):
    """Suppresses the end tokens until the output has `min_tokens`."""

    def new_state(self, new: pb.NewRow) -> _BiasRow | None:
        if not new.sampling.min_tokens:
            return None
        ends = np.array(new.sampling.end_token_ids, np.int64)
        biases = np.full(len(ends), FINITE_MIN_LOGIT, np.float32)
        return _BiasRow(ends, biases, new.prompt_tokens + new.sampling.min_tokens)


class Watermark(LogitsProcessor[tuple[float, float]]):
    """Favours a share of the vocabulary, drawn from the last token.

    Detectors repeat torch's permutation for that seed, so each line takes a call of its own.
    """

    reads_host_tokens = True

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def new_state(self, new: pb.NewRow) -> tuple[float, float] | None:
        params = new.sampling.watermark
        return (params.gamma, params.delta) if new.sampling.HasField("watermark") else None

    def __call__(
        self, logits: Tensor, states: Sequence[tuple[float, float]], lines: SampledLines
    ) -> Tensor:
        for row, (gamma, delta), context in zip(logits, states, lines.contexts(), strict=True):
            self._generator.manual_seed(_WATERMARK_KEY * context.last_token)
            order = torch.randperm(len(row), generator=self._generator, device=lines.device)
            row[order[: int(gamma * len(row))]] += delta
        return logits
