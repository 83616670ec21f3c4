"""The encoder of an encoder-decoder: one packed pass over a step's new inputs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import Ints
from outrider_shard.kv_cache.pool import KVCachePool
from outrider_shard.layers.cache_spec import CROSS_GROUP, PAGE_TOKENS, pages_for
from outrider_shard.models.encoder_decoder import EncoderBatch, EncoderDecoderLM

_FULL_SCALE = 1 << 15


class EncoderPass:
    """Fills the cross-attention pages that a step names, before the step's forward pass."""

    def __init__(self, model: EncoderDecoderLM, pool: KVCachePool, device: torch.device) -> None:
        self._model = model
        self._caches = pool.layers
        self._device = device
        self._blocks = pool.blocks[CROSS_GROUP]
        self.clear()

    def clear(self) -> None:
        """Rows without an input read the scratch page, which none of them has written."""
        for block in self._blocks:
            block[:, -1].zero_()

    def apply(self, step: pb.Step) -> None:
        if not (runs := step.encoder_runs):
            return
        inputs = self._clips(runs) if self._model.encoder_info.audio_samples else self._texts(runs)
        slots = []
        for run, length in zip(runs, inputs.lengths.tolist(), strict=True):
            if not 0 < len(run.pages) == pages_for(length):
                raise ValueError(f"an input of {length} tokens was given {len(run.pages)} pages")
            starts = np.array(run.pages, np.int64) * PAGE_TOKENS
            slots.append((starts[:, None] + np.arange(PAGE_TOKENS)).ravel()[:length])
        self._model.write_cross_kv(
            inputs, upload(np.concatenate(slots), self._device), self._caches
        )

    def _texts(self, runs: Sequence[pb.EncoderRun]) -> EncoderBatch:
        texts = [np.frombuffer(run.content, "<u4") for run in runs]
        lengths = np.array([len(text) for text in texts], np.int64)
        columns = [np.concatenate(texts), np.concatenate([np.arange(n) for n in lengths])]
        token_ids, positions = (upload(one.astype(np.int64), self._device) for one in columns)
        return EncoderBatch(lengths, self._starts(lengths), token_ids, positions)

    def _clips(self, runs: Sequence[pb.EncoderRun]) -> EncoderBatch:
        info, is_gpu = self._model.encoder_info, self._device.type == "cuda"
        staged = torch.empty(len(runs), info.audio_samples, dtype=torch.int16, pin_memory=is_gpu)
        for run, row in zip(runs, staged.numpy(), strict=True):
            clip = np.frombuffer(run.content, "<i2")
            row[: len(clip)], row[len(clip) :] = clip, 0
        samples = staged.to(self._device, non_blocking=is_gpu).float().div_(_FULL_SCALE)
        lengths = np.full(len(runs), info.audio_tokens, np.int64)
        return EncoderBatch(lengths, self._starts(lengths), samples=samples)

    def _starts(self, lengths: Ints) -> Tensor:
        return upload(np.concatenate([[0], lengths.cumsum()]), self._device)
