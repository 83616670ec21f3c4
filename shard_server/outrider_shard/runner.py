"""Turns a step into work on the device, without waiting for it."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.attention import Attention
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.graphs.capture import recorder_for
from outrider_shard.graphs.decode import DecodeGraphs
from outrider_shard.graphs.prompts import PromptGraphs
from outrider_shard.layers.context import Batch
from outrider_shard.models.loading import Model, pages_for
from outrider_shard.outcome import Outcome
from outrider_shard.rows import RowTable, Work
from outrider_shard.sampling.grammar import Grammars
from outrider_shard.sampling.prompt_scores import PromptScorer
from outrider_shard.sampling.sampler import Sampler


class Runner:
    """Owns the KV pool and the rows. Only one thread may call it."""

    def __init__(
        self,
        model: Model,
        *,
        page_count: int,
        max_rows: int,
        max_total_tokens: int,
        graph_rows: Iterable[int] = (),
        graph_tokens: Iterable[int] = (),
        grammars: Grammars | None = None,
    ) -> None:
        self._model = model
        self.caches = [  # with a scratch page after the router's
            torch.empty(shape, dtype=model.dtype, device=model.device)
            for shape in model.cache_shapes(page_count + 1)
        ]
        self._table = RowTable(max_rows, pages_for(max_total_tokens), page_count, model.device)
        self.grammars = grammars
        fast_paths = model.backend.fast_paths
        self._sampler = Sampler(
            self._table, max_total_tokens, grammars, model.ranks, model.device, fast_paths
        )
        self._scorer = PromptScorer(model.decoder.head, model.device)
        self._prefill = model.backend.prefill()
        self._decode = model.backend.decode()
        parts = (model, self._table, self.caches, recorder_for(model.device, fast_paths))
        self._prompt_graphs = PromptGraphs(*parts, graph_tokens)
        self._decode_graphs = DecodeGraphs(*parts, self._sampler, graph_rows)

    def reset(self) -> None:
        """Forget every row."""
        self._table.clear()
        self._sampler.clear()
        self._scorer.clear()

    def launch(self, step: pb.Step) -> Outcome:
        self._table.apply(step)
        self._sampler.apply(step)
        self._scorer.apply(step)
        work = self._table.take_work(step)
        outcome = Outcome(self._model.device)
        for _ in range(1 + step.decode.repeats if len(work.rows) else 0):
            self._sampler.before_forward()
            if not self._decode_graphs.fit(work):
                self._sample(work, self._forward(step.prefill, work, outcome), outcome)
            elif self._sampler.only_draws(work.rows):
                outcome.add_tokens(self._decode_graphs.forward_and_draw(work))
            else:
                self._sample(work, self._decode_graphs.forward(work), outcome)
        return outcome.seal(work.samples)

    def _forward(self, prefill: pb.Prefill, work: Work, outcome: Outcome) -> Tensor:
        """Advances the rows, and returns the hidden state of each one's last token."""
        last_tokens = upload(work.last_tokens, self._model.device)
        if self._prompt_graphs.fit(work):
            every = self._prompt_graphs.forward(work)
        elif self._scorer.scores_any(prefill):
            every = self._without_graph(work, None)
        else:
            return self._without_graph(work, last_tokens)
        self._scorer.score(prefill, every[len(work.decoding) :], outcome)
        return every[last_tokens]

    def _without_graph(self, work: Work, wanted: Tensor | None) -> Tensor:
        table, device, decoding = self._table, self._model.device, len(work.decoding)
        attentions: list[tuple[slice, Attention]] = []
        for span, attention, rows, counts, shared in (
            (slice(decoding), self._decode, work.decoding, np.ones(decoding, int), work.shared),
            (slice(decoding, None), self._prefill, work.prefilling, work.chunk_counts, ()),
        ):
            if len(rows):
                starts = upload(np.concatenate([[0], counts.cumsum()]), device)
                attention.plan(table.sequences(rows, counts, upload(rows, device), starts, shared))
                attentions.append((span, attention))
        tokens = table.tokens(upload(table.describe_tokens(work, work.token_count), device))
        hidden = self._model.decoder(Batch(tokens, attentions, wanted), self.caches)
        table.advance(work.rows, work.counts)
        return hidden

    def _sample(self, work: Work, hidden: Tensor, outcome: Outcome) -> None:
        (places,) = work.samples.nonzero()
        if len(places) == 0:
            return
        if len(places) < len(hidden):
            hidden = hidden[upload(places, self._model.device)]
        logits = self._model.decoder.head(hidden)
        outcome.add_tokens(self._sampler(logits, work.rows[places], places, outcome))
