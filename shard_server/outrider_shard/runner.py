"""Turns a step into work on the device, without waiting for it."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.attention import Attention
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.graphs import DecodeGraphs
from outrider_shard.layers.context import Batch, Tokens
from outrider_shard.models.loading import Model, pages_for
from outrider_shard.outcome import Outcome
from outrider_shard.rows import Ints, RowTable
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
        grammars: Grammars | None = None,
    ) -> None:
        self._model = model
        self.caches = [  # with a scratch page after the router's
            torch.empty(shape, dtype=model.dtype, device=model.device)
            for shape in model.cache_shapes(page_count + 1)
        ]
        self._table = RowTable(max_rows, pages_for(max_total_tokens), page_count, model.device)
        self.grammars = grammars
        self._sampler = Sampler(self._table, max_total_tokens, grammars, model.device)
        self._scorer = PromptScorer(model.decoder.head, model.device)
        self._prefill = model.backend.prefill()
        self._decode = model.backend.decode()
        self._graphs = DecodeGraphs(model, self._table, self.caches, graph_rows)

    def reset(self) -> None:
        """Forget every row."""
        self._table.clear()
        self._sampler.clear()
        self._scorer.clear()

    def launch(self, step: pb.Step) -> Outcome:
        self._table.apply(step)
        self._sampler.apply(step)
        self._scorer.apply(step)
        chunks = len(step.prefill.rows)
        rows = np.array([*step.prefill.rows, *step.decode.rows], np.int64)
        counts = np.ones_like(rows)
        counts[:chunks] = step.prefill.token_counts
        samples = np.ones(len(rows), bool)
        outcome = Outcome(self._model.device)

        if chunks:
            prompts, samples[:chunks] = self._table.take_chunks(rows[:chunks], counts[:chunks])
            hidden = self._forward(rows, counts, chunks, prompts)
            self._scorer.score(step.prefill, hidden, outcome)
        elif 0 < len(rows) <= self._graphs.max_rows:
            hidden = self._graphs(rows)
        else:
            hidden = self._forward(rows, counts, 0, None)
        self._table.advance(rows, counts)

        if samples.any():
            (places,) = samples.nonzero()
            sampled_rows, ends = self._table.upload(rows[places], counts.cumsum()[places] - 1)
            logits = self._model.decoder.head(hidden[ends])
            positions = self._table.computed_tokens[sampled_rows]
            token_ids, logprobs = self._sampler(logits, rows[places], places, positions, outcome)
            self._table.last_tokens[sampled_rows] = self._model.ranks.broadcast(token_ids)
            self._sampler.record(sampled_rows, positions, token_ids)
            outcome.add_tokens(token_ids, logprobs)
        return outcome.seal(samples)

    def _forward(self, rows: Ints, counts: Ints, chunks: int, prompts: Tokens | None) -> Tensor:
        """One pass over the first `chunks` rows' `prompts`, and the other rows' last tokens."""
        parts: list[Tokens] = []
        attentions: list[tuple[slice, Attention]] = []
        prompt_tokens = int(counts[:chunks].sum())
        if prompts is not None:
            self._plan(self._prefill, rows[:chunks], counts[:chunks])
            parts.append(prompts)
            attentions.append((slice(prompt_tokens), self._prefill))
        if len(rows) > chunks:
            decoding = self._plan(self._decode, rows[chunks:], counts[chunks:])
            parts.append(self._table.last_sampled(decoding))
            attentions.append((slice(prompt_tokens, None), self._decode))
        tokens = Tokens(*map(torch.cat, zip(*parts, strict=True)))
        return self._model.decoder(Batch(tokens, attentions), self.caches)

    def _plan(self, attention: Attention, rows: Ints, counts: Ints) -> Tensor:
        """Returns the rows, on the device."""
        rows_on_device = upload(rows, self._model.device)
        starts = upload(np.concatenate([[0], counts.cumsum()]), self._model.device)
        attention.plan(self._table.sequences(rows, counts, rows_on_device, starts))
        return rows_on_device
