"""What a draft head keeps of the target's passes: its KV, and each row's latest features."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.indexing import HeadState
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import InputBatch
from outrider_shard.kv_cache.pool import KVCachePool
from outrider_shard.layers.model_input import InputTokens, ModelInput
from outrider_shard.models.model import LoadedModel, ModelOutput


class HeadCache:
    """It is updated inside each of the target's passes, before any token is sampled.

    The KV that MTP and EAGLE have at a position needs the next token. So each token of a pass
    writes the position before its own, and a row's last position waits for the next pass. The last
    position of a prefix hit is not written again, since other rows share its page. It may stem from
    another next token, or from an earlier owner of the page, which changes only drafts.
    """

    def __init__(self, model: LoadedModel, input_batch: InputBatch, page_count: int) -> None:
        assert model.draft_head is not None
        self._head, backend = model.draft_head
        self._input_batch = input_batch
        # A position that was never written may be read, and must not hold NaN.
        self.pool = KVCachePool(
            self._head.caches, self._head.cache_group_ids(), [page_count], zeroed=True
        )
        self._segments = [(slice(0), backend.decode())]  # nothing attends, so it needs no plan
        # For each row, the first position that it computes itself.
        first_positions = torch.zeros_like(input_batch.computed_tokens)
        self.first_positions_host = np.zeros_like(input_batch.computed_tokens_host)
        # A ring by position for each row. It holds all of a pass's drafts, whichever are accepted.
        shape = (len(first_positions), 1 + model.draft_tokens, self._head.feature_size)
        features = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.state = HeadState(features, first_positions)

    def apply(self, step: pb.Step) -> None:
        if step.new_rows:
            rows, firsts = np.array([(new.row, new.cached_tokens) for new in step.new_rows]).T
            self.first_positions_host[rows] = firsts
            rows_on_device, firsts_on_device = self._input_batch.upload(rows, firsts)
            self.state.first_positions[rows_on_device] = firsts_on_device

    def update(self, batch: ModelInput, output: ModelOutput) -> None:
        head, tokens, ops = self._head, batch.tokens, self._input_batch.ops
        features, rows, positions = head.features(output), tokens.rows, tokens.positions
        tokens = replace(tokens, images=None)  # a head sees an image's placeholder tokens
        if head.caches and head.reads_next_token:
            previous, its_rows, before = ops.previous_features(
                self.state, features, rows, positions
            )
            self._write(self._input_batch.tokens_at(tokens.ids, before, its_rows), previous)
        elif head.caches:
            self._write(tokens, features)
        if not head.feature_size:
            return
        if not head.aux_layers and batch.output_indices is not None:
            rows, positions = rows[batch.output_indices], positions[batch.output_indices]
        ops.keep_features(self.state, features, rows, positions)

    def _write(self, tokens: InputTokens, features: Tensor) -> None:
        ctx = self._head.context(ModelInput(tokens, self._segments), self.pool.layers)
        self._head.write_kv(features, ctx)
