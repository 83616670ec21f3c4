"""Each row's sampling settings, and their use on a batch of logits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.sampling import Draw, find_cutoffs, noise_key, sample_for
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.rows import Ints


class Sampler:
    def __init__(self, max_rows: int, vocab_size: int, device: torch.device) -> None:
        self._temperatures = np.zeros(max_rows, np.float32)
        self._keys = np.zeros(max_rows, np.int64)
        self._top_k = np.zeros(max_rows, np.int64)
        self._top_p = np.zeros(max_rows, np.float32)
        self._vocab_size = vocab_size
        self._device = device
        self._sample = sample_for(device)

    def add(self, new_rows: Sequence[pb.NewRow]) -> None:
        for new in new_rows:
            asked = new.sampling
            self._temperatures[new.row] = asked.temperature
            self._keys[new.row] = noise_key(asked.seed, asked.choice_index)
            self._top_k[new.row] = min(asked.top_k or self._vocab_size, self._vocab_size)
            self._top_p[new.row] = asked.top_p if asked.HasField("top_p") else 1

    def __call__(self, logits: Tensor, rows: Ints, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's token and its logprob."""
        temperatures = upload(self._temperatures[rows], self._device)
        keys = upload(self._keys[rows], self._device)
        cutoffs = self._cutoffs(logits, rows, temperatures)
        return self._sample(logits, Draw(temperatures, keys, positions, cutoffs))

    def _cutoffs(self, logits: Tensor, rows: Ints, temperatures: Tensor) -> Tensor | None:
        """Only rows with top-k or top-p pay for a sort."""
        top_k, top_p = self._top_k[rows], self._top_p[rows]
        narrowed = (top_k < self._vocab_size) | (top_p < 1)
        (chosen,) = np.nonzero(narrowed & (self._temperatures[rows] > 0))
        if len(chosen) == 0:
            return None
        at = upload(chosen, self._device)
        cutoffs = torch.full_like(temperatures, -torch.inf)
        cutoffs[at] = find_cutoffs(
            logits[at],
            temperatures[at],
            upload(top_k[chosen], self._device),
            upload(top_p[chosen], self._device),
        )
        return cutoffs
