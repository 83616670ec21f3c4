"""Drafts from a smaller model. It samples with the target's noise, so the two tend to agree."""

from dataclasses import replace

import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import ForwardBatch, InputBatch
from outrider_shard.forward.forward_pass import BufferSizes, ForwardPass
from outrider_shard.forward.graph_capture import GraphRecorder
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.gumbel import GumbelSampler
from outrider_shard.speculation.drafter import Drafter
from outrider_shard.speculation.forced_tokens import ForcedTokens


class ModelDrafter(Drafter):
    """Proposes tokens with a draft model.

    All its layers use the page ids of the target's cache group 0. It computes every token that the
    target does, so a page from the prefix cache holds the KV of both.

    The two vocabularies may be padded to different sizes, so ids are clamped on their way across.
    """

    def __init__(
        self,
        target: LoadedModel,
        target_batch: InputBatch,
        sizes: BufferSizes,
        recorder: GraphRecorder,
    ) -> None:
        assert target.draft is not None
        model, self._target_batch = target.draft, target_batch
        self._highest_id = model.traits.vocab_size - 1
        self._highest_target_id = target.traits.vocab_size - 1
        sizes = sizes._replace(page_counts=sizes.page_counts[:1], shared_pool=None)
        self._input_batch = sizes.new_input_batch(model.device)
        self._gumbel = GumbelSampler(model, self._input_batch)
        self._forward = ForwardPass(model, sizes, self._input_batch, [self._gumbel], recorder)
        (self.blocks,) = self._forward.pool.blocks

    def clear(self) -> None:
        self._input_batch.clear()

    def apply(self, step: pb.Step) -> None:
        self._input_batch.apply(step)
        self._gumbel.apply(step)

    def before_plain_pass(self, batch: ForwardBatch) -> None:
        self._sync_with_target()
        self._compute(batch)

    def propose(self, batch: ForwardBatch, size: int | None) -> None:
        drafts = self._target_batch.drafts[: len(batch.decoding), : batch.draft_tokens]
        self.propose_with(None, batch, size, drafts)

    def propose_with(
        self, forced: ForcedTokens | None, batch: ForwardBatch, size: int | None, drafts: Tensor
    ) -> None:
        """It goes on from the forced tokens, so that its KV is theirs."""
        self._sync_with_target()
        if len(batch.prefilling):
            self._compute(batch.only_chunks())
        decoding = batch.only_decoding()
        for index, column in enumerate(drafts.unbind(1)):
            column.copy_(self._forward.forward_for(decoding, self._gumbel)()[:, 0])
            if forced:
                forced.replace(column[:, None], index)
                rows = upload(batch.decoding, drafts.device)
                self._input_batch.last_tokens[rows] = column.clamp(max=self._highest_id)
        drafts.clamp_(max=self._highest_target_id)
        self._forward(decoding)  # for the last draft's KV

    def _compute(self, batch: ForwardBatch) -> None:
        chunk_ids = batch.chunk_ids.clip(max=self._highest_id)
        self._forward(replace(batch, chunk_ids=chunk_ids, images=None))  # it drafts without images

    def _sync_with_target(self) -> None:
        draft, target = self._input_batch, self._target_batch
        draft.computed_tokens_host[:] = target.computed_tokens_host
        draft.computed_tokens.copy_(target.computed_tokens)
        torch.clamp(target.last_tokens, max=self._highest_id, out=draft.last_tokens)
