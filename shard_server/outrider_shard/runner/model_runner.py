"""Turns a step into work on the device, without waiting for it."""

from functools import partial
from typing import Protocol

import torch

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.image_rows import ImageRows
from outrider_shard.batch.image_store import ImageStore
from outrider_shard.batch.output import IntermediateTensors, ModelRunnerOutput
from outrider_shard.batch.row_table import ForwardBatch
from outrider_shard.forward.forward_pass import BufferSizes, ForwardPass
from outrider_shard.forward.graph_capture import recorder_for
from outrider_shard.kv_cache.offload import HostPool
from outrider_shard.kv_cache.pool import copy_pages
from outrider_shard.lora.placement import Placement
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.grammar import Grammars
from outrider_shard.sampling.prompt_logprobs import PromptScorer
from outrider_shard.sampling.sampler import Sampler
from outrider_shard.speculation.speculator import Speculator


class _Part(Protocol):
    def apply(self, step: pb.Step) -> None: ...

    def clear(self) -> None: ...


class ModelRunner:
    """Owns the KV pool, the images and the rows. Only one thread may call it."""

    def __init__(
        self, model: LoadedModel, sizes: BufferSizes, grammars: Grammars | None = None
    ) -> None:
        recorder = recorder_for(model.device, model.backend.fast_paths)
        self._model = model
        self.images = self._image_rows = None
        if model.vision is None:
            self._table = sizes.new_table(model.device)
        else:
            tower, info = model.vision
            if tower is not None:
                self.images = ImageStore(tower, sizes.image_cache_tokens, model.dtype, model.device)
            features = self.images.features if self.images else torch.empty(0)
            self._table = sizes.new_table(model.device, features)
            self._image_rows = ImageRows(info, self.images, self._table)
        self.grammars = grammars
        self._sampler = Sampler(model, self._table, sizes.max_total_tokens, grammars)
        self._scorer = PromptScorer(model.decoder.head, model.device)
        self._forward = ForwardPass(model, sizes, self._table, self._sampler.gumbel, recorder)
        self.speculator = Speculator(self._forward, self._sampler, sizes, recorder)
        self.caches = self._forward.caches
        placement = Placement(model.decoder.adapters, self._table.adapter_slots)
        first, *others = self._forward.pool.blocks
        self._blocks = [[*first, *self.speculator.blocks], *others]
        self._host = None
        if sizes.host_page_counts:
            self._host = HostPool(self._blocks, sizes.host_page_counts, model.device)
        parts = (self.speculator, self._table, self._sampler, self._scorer, placement)
        self._parts: list[_Part] = [*parts, *(one for one in (self._image_rows, self._host) if one)]

    def reset(self) -> None:
        """Forget every row and encoded image."""
        for part in self._parts:
            part.clear()
        self._model.decoder.release(range(self._table.padding_row))

    def launch(
        self, step: pb.Step, received: IntermediateTensors | None = None
    ) -> ModelRunnerOutput:
        for part in self._parts:
            part.apply(step)
        copy_pages(self._blocks, step.page_copies)
        self._model.decoder.release(step.released_rows)
        if received:
            self._take_over(step, received)
        work, draft_tokens = self._table.take_work(step), step.decode.draft_tokens
        if self._image_rows:
            work = self._image_rows.add_to(work)
        output = ModelRunnerOutput(self._model.device, draft_tokens)
        for _ in range(1 + step.decode.extra_passes if len(work.rows) else 0):
            if not self._model.ranks.samples:
                output.intermediate = self._hand_on(work, draft_tokens)
            elif draft_tokens:
                self.speculator.run(work, draft_tokens, output)
            else:
                self._run(step.prefill, work, output)
        if self._host:
            self._host.report(output)
        return output.seal(work.samples)

    def _take_over(self, step: pb.Step, received: IntermediateTensors) -> None:
        if not self._model.ranks.samples:
            self._table.catch_up(step.decode)
        if received.hidden is not None and self._model.decoder.stage_input:
            self._model.decoder.stage_input.put(received.hidden)
        if received.drafts is not None:
            self.speculator.receive(received.drafts)

    def _hand_on(self, work: ForwardBatch, draft_tokens: int) -> IntermediateTensors:
        if draft_tokens:
            return self.speculator.hand_on(work, draft_tokens)
        self.speculator.follow(work)
        return IntermediateTensors(self._forward.of_every_token(work))

    def _run(self, prefill: pb.Prefill, work: ForwardBatch, output: ModelRunnerOutput) -> None:
        self._sampler.before_forward()
        self.speculator.follow(work)
        if len(work.prefilling) == 0 and self._sampler.only_draws(work.rows):
            output.add_tokens(self._forward.and_draw(work))
            return
        score = partial(self._scorer.score, prefill, output=output)
        hidden = self._forward(work, score if self._scorer.scores_any(prefill) else None)
        (places,) = work.samples.nonzero()
        if len(places) == 0:
            return
        if len(places) < len(hidden):
            hidden = hidden[upload(places, self._model.device)]
        logits = self._model.decoder.head(hidden)
        output.add_tokens(self._sampler(logits, work.rows[places], places, output))
