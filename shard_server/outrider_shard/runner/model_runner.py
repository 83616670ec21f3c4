"""The model runner: executes the scheduler's steps on the device, without waiting for them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.cross_batch import CrossInputBatch
from outrider_shard.batch.input_batch import ForwardBatch, InputBatch, Ints
from outrider_shard.batch.media_rows import MediaRows
from outrider_shard.batch.media_store import MediaStore
from outrider_shard.batch.output import IntermediateTensors, ModelRunnerOutput
from outrider_shard.forward.draft_limits import max_draft_rows
from outrider_shard.forward.encoder_pass import EncoderPass
from outrider_shard.forward.forward_pass import BufferSizes, ForwardPass
from outrider_shard.forward.graph_capture import graph_recorder_for
from outrider_shard.kv_cache.offload import HostKVCache
from outrider_shard.kv_cache.pool import copy_pages, move_pages
from outrider_shard.layers.cache_spec import pages_for
from outrider_shard.lora.slot_manager import LoRASlotManager
from outrider_shard.models.encoder_decoder import EncoderDecoderLM
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.grammar import GrammarProcessor
from outrider_shard.sampling.prompt_logprobs import PromptScorer
from outrider_shard.sampling.sampler import Sampler
from outrider_shard.speculation.speculator import Speculator, drafter_for

# Rows are sampled in slices of so many logits, whose memory the KV cache cannot have. With fewer
# rows than this, the LM head would wait for its weights.
_SLICE_LOGITS, _MIN_SLICE_ROWS = 1 << 26, 256


class _StepListener(Protocol):
    """Keeps state by row, which each step updates."""

    def apply(self, step: pb.Step) -> None: ...

    def clear(self) -> None: ...


class ModelRunner:
    """Runs a step's forward passes and sampling. Only one thread may call it.

    It owns the KV cache, the encoder cache and the input batch.
    """

    def __init__(
        self,
        model: LoadedModel,
        sizes: BufferSizes,
        grammars: GrammarProcessor | None = None,
        more_blocks: Sequence[Tensor] = (),
    ) -> None:
        """`more_blocks` are caches with group 0's page ids, as in `KVCachePool.blocks`."""
        recorder = graph_recorder_for(model.device, model.backend.fast_paths)
        self._model = model
        self._slice_rows = max(_SLICE_LOGITS // model.traits.vocab_size, _MIN_SLICE_ROWS)
        self.media = self._media_rows = None
        if longest := model.traits.max_encoder_tokens(sizes.max_total_tokens):
            shape = (sizes.max_rows, pages_for(sizes.max_total_tokens), sizes.page_counts)
            self._input_batch: InputBatch = CrossInputBatch(*shape, model.device, longest)
        elif model.vision is None:
            self._input_batch = sizes.new_input_batch(model.device)
        else:
            tower = model.vision.tower
            if tower is not None:
                self.media = MediaStore(tower, sizes.image_cache_tokens, model.dtype, model.device)
            features = self.media.features if self.media else torch.empty(0)
            self._input_batch = sizes.new_input_batch(model.device, features)
            self._media_rows = MediaRows(self.media, self._input_batch)
        self.grammars = grammars
        rows = max(sizes.graph_rows, default=0)
        lines = max(rows, min(rows, max_draft_rows(model)) * (1 + model.draft_tokens))
        self._sampler = Sampler(model, self._input_batch, sizes.max_total_tokens, grammars, lines)
        self._scorer = PromptScorer(model.decoder.head, model.device)
        drafter = drafter_for(model, self._input_batch, self._sampler, sizes, recorder)
        self._forward = ForwardPass(
            model, sizes, self._input_batch, self._sampler.capturable, recorder, drafter.observe
        )
        self.speculator = Speculator(self._forward, drafter, self._sampler, sizes, recorder)
        self.caches = self._forward.caches
        self.capture_next = self._forward.capture_next
        placement = LoRASlotManager(model.decoder.adapters, self._input_batch.adapter_slots)
        first, *others = self._forward.pool.blocks
        self._blocks = [[*first, *drafter.blocks, *more_blocks], *others]
        self._host = None
        if sizes.host_page_counts:
            self._host = HostKVCache(self._blocks, sizes.host_page_counts, model.device)
        parts = (self.speculator, self._input_batch, self._sampler, self._scorer, placement)
        self._listeners: list[_StepListener] = list(parts)
        self._listeners += [one for one in (self._media_rows, self._host) if one]
        if isinstance(model.decoder, EncoderDecoderLM):
            self._listeners.append(EncoderPass(model.decoder, self._forward.pool, model.device))

    def reset(self) -> None:
        """Forget every row and encoded image."""
        for listener in self._listeners:
            listener.clear()
        self._model.decoder.release(range(self._input_batch.padding_row))

    def launch(
        self, step: pb.Step, received: IntermediateTensors | None = None
    ) -> ModelRunnerOutput:
        """Queues the step on the device. `received` comes from the previous pipeline stage."""
        for resize in step.resizes:
            self._resize(resize)
        for listener in self._listeners:
            listener.apply(step)
        copy_pages(self._blocks, step.page_copies)
        self._model.decoder.release(step.released_rows)
        if received:
            self._receive_from_previous_stage(step, received)
        batch = self._input_batch.prepare_batch(step)
        if self._media_rows:
            batch = self._media_rows.add_to(batch)
        output = ModelRunnerOutput(self._model.device, batch.draft_tokens)
        for _ in range(1 + step.decode.extra_passes if len(batch.rows) else 0):
            if not self._model.ranks.is_last_pp_rank:
                output.intermediate = self._run_early_stage(batch)
            elif batch.draft_tokens:
                self._run_with_drafts(step.prefill, batch, output)
            else:
                self._run(step.prefill, batch, output)
        if self._host:
            self._host.report(output)
        return output.mark_launched(batch.samples)

    def _resize(self, resize: pb.Resize) -> None:
        if self._host:  # it does not know which pages and states have the same memory
            self._host.finish(resize.transfers)
        for moves in resize.moves:
            move_pages(self._blocks[moves.group], moves)

    def _receive_from_previous_stage(self, step: pb.Step, received: IntermediateTensors) -> None:
        if not self._model.ranks.is_last_pp_rank:
            self._input_batch.sync_with_sampler(step.decode)
        if received.hidden is not None and self._model.decoder.stage_input:
            self._model.decoder.stage_input.put(received.hidden)
        if received.drafts is not None:
            self.speculator.receive(received.drafts)

    def _run_early_stage(self, batch: ForwardBatch) -> IntermediateTensors:
        if batch.draft_tokens:
            return self.speculator.run_early_stage(batch)
        self.speculator.before_plain_pass(batch)
        return IntermediateTensors(self._forward.all_hidden_states(batch))

    def _run(self, prefill: pb.Prefill, batch: ForwardBatch, output: ModelRunnerOutput) -> None:
        self.speculator.before_plain_pass(batch)
        is_one_slice = len(batch.prefilling) == 0 and len(batch.rows) <= self._slice_rows
        if is_one_slice and (in_graph := self._sampler.for_graph(batch.rows)):
            in_graph.run(self._forward.forward_for(batch, in_graph.sampler), output)
            return
        hidden = self._forward(batch, self._scoring(prefill, output))
        self._sample_rows(hidden, batch, output)

    def _run_with_drafts(
        self, prefill: pb.Prefill, batch: ForwardBatch, output: ModelRunnerOutput
    ) -> None:
        of_chunks, verified = self.speculator.verify(batch, self._scoring(prefill, output))
        if of_chunks is not None:
            self._sample_rows(of_chunks, batch, output)
            output.end_prompts()
        self.speculator.accept(verified, batch, output)

    def _scoring(
        self, prefill: pb.Prefill, output: ModelRunnerOutput
    ) -> Callable[[Tensor], None] | None:
        if not self._scorer.scores_any(prefill):
            return None
        return partial(self._scorer.score, prefill, output=output)

    def _sample_rows(self, hidden: Tensor, batch: ForwardBatch, output: ModelRunnerOutput) -> None:
        """`hidden` has a state for each of the batch's first rows."""
        (indices,) = batch.samples[: len(hidden)].nonzero()
        if len(indices) == 0:
            return
        if len(indices) < len(hidden):
            hidden = hidden[upload(indices, self._model.device)]
        output.add_tokens(self._sample(hidden, batch.rows[indices], indices, output))

    def _sample(
        self, hidden: Tensor, rows: Ints, indices: Ints, output: ModelRunnerOutput
    ) -> Tensor:
        head, size = self._model.decoder.head, self._slice_rows
        spans = [slice(start, start + size) for start in range(0, len(rows), size)]
        parts = [self._sampler(head(hidden[at]), rows[at], indices[at], output) for at in spans]
        return torch.cat(parts) if len(parts) > 1 else parts[0]
