"""Prompt logprobs, from the model's raw logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import Ints
from outrider_shard.batch.output import ModelRunnerOutput
from outrider_shard.sampling.base import log_softmax
from outrider_shard.sampling.logprobs import top_logprobs_of

_TOKENS_PER_CHUNK = 256  # bounds the logits' memory


@dataclass
class _Prompt:
    token_ids: Ints
    top_count: int
    position: int  # of the next token to score, which the token before it predicts


class PromptScorer:
    """Computes the logprobs of prompt tokens, chunk by chunk, for the rows that ask."""

    def __init__(self, head: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self._head = head
        self._device = device
        self._prompts: dict[int, _Prompt] = {}

    def clear(self) -> None:
        self._prompts.clear()

    def apply(self, step: pb.Step) -> None:
        for row in step.released_rows:
            self._prompts.pop(row, None)
        for new in step.new_rows:
            if new.score_prompt:
                token_ids = np.array(new.token_ids, np.int64)
                top_count = new.sampling.top_logprobs
                self._prompts[new.row] = _Prompt(token_ids, top_count, new.cached_tokens + 1)

    def scores_any(self, prefill: pb.Prefill) -> bool:
        return not self._prompts.keys().isdisjoint(prefill.rows)

    def score(self, prefill: pb.Prefill, hidden: Tensor, output: ModelRunnerOutput) -> None:
        """`hidden` starts with the chunks' tokens. Each one's state predicts the next."""
        start = 0
        for index, (row, count) in enumerate(zip(prefill.rows, prefill.token_counts, strict=True)):
            if prompt := self._prompts.get(row):
                extras = output.result.extras[index]
                extras.prompt_position = prompt.position
                targets = prompt.token_ids[prompt.position :][:count]
                prompt.position += count
                for first in range(0, len(targets), _TOKENS_PER_CHUNK):
                    part = upload(targets[first:][:_TOKENS_PER_CHUNK], self._device)
                    states = hidden[start + first :][: len(part)]
                    logprobs = log_softmax(self._head(states).float())
                    best = logprobs.topk(prompt.top_count)
                    chosen = logprobs.gather(1, part[:, None])[:, 0]
                    output.when_done(partial(_fill, extras), chosen, best.indices, best.values)
            start += count


def _fill(
    extras: pb.RowExtras, chosen: list[float], top_ids: list[list[int]], top: list[list[float]]
) -> None:
    extras.prompt_logprobs.extend(chosen)
    extras.prompt_top.extend(map(top_logprobs_of, top_ids, top))
