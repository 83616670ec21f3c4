"""Gumbel-max sampling, entirely on the device."""

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.sampling import SamplingInputs, noise_key, sample_for
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import InputBatch
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.token_sampler import TokenSampler


class GumbelSampler(TokenSampler):
    """Samples by each row's temperature, with noise hashed from seed, position and token."""

    def __init__(self, model: LoadedModel, input_batch: InputBatch) -> None:
        super().__init__(input_batch)
        self._ranks = model.ranks
        self._device = model.device
        self._sample = sample_for(model.device, model.backend.fast_paths)
        self._keys = torch.zeros_like(input_batch.last_tokens)
        self._temperatures = torch.zeros_like(self._keys, dtype=torch.float32)

    def apply(self, step: pb.Step) -> None:
        if not step.new_rows:
            return
        params = [new.sampling for new in step.new_rows]
        rows, keys = self._input_batch.upload(
            np.array([new.row for new in step.new_rows], np.int64),
            np.array([noise_key(one.seed, one.choice_index) for one in params], np.int64),
        )
        self._keys[rows] = keys
        temperatures = np.array([one.temperature for one in params], np.float32)
        self._temperatures[rows] = upload(temperatures, self._device)

    def at(self, logits: Tensor, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        inputs = SamplingInputs(self._temperatures[rows], self._keys[rows], positions)
        token_ids, logprobs = self._sample(logits, inputs)
        return self._ranks.broadcast(token_ids), logprobs
