"""Turns a step into work on the device, without waiting for it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.attention import Attention
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.graphs import DecodeGraphs
from outrider_shard.layers.context import Batch, Tokens
from outrider_shard.models.loading import Model, pages_for
from outrider_shard.rows import Ints, RowTable
from outrider_shard.sampler import Sampler


@dataclass(frozen=True)
class Launched:
    """A step that the device may still be running."""

    samples: npt.NDArray[np.bool_]  # for each row of the step
    token_ids: Tensor  # on the host, like `logprobs`, and filled once `done`
    logprobs: Tensor
    done: torch.cuda.Event | None

    def wait(self) -> pb.StepResult:
        if self.done is not None:
            self.done.synchronize()
        return pb.StepResult(
            token_counts=self.samples.astype(int).tolist(),
            token_ids=self.token_ids.tolist(),
            logprobs=self.logprobs.tolist(),
        )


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
    ) -> None:
        self._model = model
        self.caches = [  # with a scratch page after the router's
            torch.empty(shape, dtype=model.dtype, device=model.device)
            for shape in model.cache_shapes(page_count + 1)
        ]
        self._table = RowTable(max_rows, pages_for(max_total_tokens), page_count, model.device)
        self._sampler = Sampler(max_rows, model.spec.vocab_size, model.device)
        self._prefill = model.backend.prefill()
        self._decode = model.backend.decode()
        self._graphs = DecodeGraphs(model, self._table, self.caches, graph_rows)

    def reset(self) -> None:
        """Forget every row."""
        self._table.clear()

    def launch(self, step: pb.Step) -> Launched:
        self._table.apply(step)
        self._sampler.add(step.new_rows)
        chunks = len(step.prefill.rows)
        rows = np.array([*step.prefill.rows, *step.decode.rows], np.int64)
        counts = np.ones_like(rows)
        counts[:chunks] = step.prefill.token_counts
        samples = np.ones(len(rows), bool)

        if chunks:
            prompts, samples[:chunks] = self._table.take_chunks(rows[:chunks], counts[:chunks])
            hidden = self._forward(rows, counts, chunks, prompts)
        elif 0 < len(rows) <= self._graphs.max_rows:
            hidden = self._graphs(rows)
        elif len(rows):
            hidden = self._forward(rows, counts, 0, None)
        self._table.advance(rows, counts)
        if not samples.any():
            return self._reply(samples, torch.empty(0), torch.empty(0))

        sampled_rows, last_tokens = self._table.upload(rows[samples], counts.cumsum()[samples] - 1)
        logits = self._model.decoder.head(hidden[last_tokens])
        positions = self._table.computed_tokens[sampled_rows]
        token_ids, logprobs = self._sampler(logits, rows[samples], positions)
        self._table.last_tokens[sampled_rows] = self._model.ranks.broadcast(token_ids)
        return self._reply(samples, token_ids, logprobs)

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

    def _reply(
        self, samples: npt.NDArray[np.bool_], token_ids: Tensor, logprobs: Tensor
    ) -> Launched:
        if self._model.device.type != "cuda":
            return Launched(samples, token_ids.cpu(), logprobs.cpu(), None)
        token_ids, logprobs = (t.to("cpu", non_blocking=True) for t in (token_ids, logprobs))
        done = torch.cuda.Event(blocking=True)
        done.record()
        return Launched(samples, token_ids, logprobs, done)
