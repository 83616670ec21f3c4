"""The sampler: from logits to tokens, through the logits processors that each row uses."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import InputBatch, Ints
from outrider_shard.batch.output import ModelRunnerOutput
from outrider_shard.models.model import LoadedModel, ModelTraits
from outrider_shard.sampling.base import Processor, TableProcessor
from outrider_shard.sampling.biases import LogitBias, MinTokens, Watermark
from outrider_shard.sampling.filters import Truncation, TypicalP
from outrider_shard.sampling.generation_rules import GenerationRulesProcessor
from outrider_shard.sampling.grammar import GrammarProcessor
from outrider_shard.sampling.graph_masks import GrammarRows, GraphPass, MaskBuffer
from outrider_shard.sampling.gumbel import GumbelSampler
from outrider_shard.sampling.host_tokens import HostTokens, TokensInFlight
from outrider_shard.sampling.logprobs import RawLogprobs, TopLogprobs
from outrider_shard.sampling.penalties import Dry, Penalties
from outrider_shard.sampling.processing import PassSampler, Stage, TableSampler
from outrider_shard.sampling.report import PassReport
from outrider_shard.sampling.restrictions import AllowedTokens, BadWords
from outrider_shard.sampling.thinking_budget import ThinkingBudget
from outrider_shard.sampling.token_sampler import TokenSampler
from outrider_shard.sampling.whisper import NoSpeechLogprob, WhisperRules

_ROWS_PER_CHUNK = 128  # of logits; bounds the memory of their copies


class Sampler:
    """Keeps each row's sampling state, and gives the cheapest `TokenSampler` for some rows."""

    def __init__(
        self,
        model: LoadedModel,
        input_batch: InputBatch,
        max_tokens: int,
        grammars: GrammarProcessor | None,
        graph_lines: int,
    ) -> None:
        """`graph_lines` is the most lines of logits that a graph will have."""
        device, max_rows = model.device, len(input_batch.last_tokens)
        # Updated only for rows whose processors read it. Beyond a row's end it may hold junk.
        width = max_tokens + model.draft_tokens + 1
        self.history = torch.empty((max_rows, width), dtype=torch.int32, device=device)
        penalties = Penalties(self.history, counts_prompt=model.traits.rows_hold_one_text)
        probes, rules = _of_encoder_decoder(model.traits, self.history)
        truncation = Truncation(model, max_rows)
        in_order: list[Processor | None] = [
            *(*probes, RawLogprobs(), Watermark(device), penalties, *rules),
            *(Dry(device), LogitBias(), MinTokens()),
            *(grammars, ThinkingBudget(), AllowedTokens(device), BadWords()),
            *(truncation, TypicalP(model.backend.fast_paths), TopLogprobs()),
        ]
        self._processors = processors = list(filter(None, in_order))
        self._in_use = np.zeros((len(processors), max_rows), bool)
        self._states = np.full(self._in_use.shape, None)
        self._first_token_only = [processors.index(probe) for probe in probes]
        self._host_tokens = np.full(max_rows, None)
        self._has_table = np.array([isinstance(p, TableProcessor) for p in processors])
        self._is_eager = ~self._has_table & [p is not grammars for p in processors]
        self._grammars = grammars
        self._device = device
        self.gumbel = GumbelSampler(model, input_batch)
        self._parts = (input_batch, self.gumbel, self.history)
        self._masks = None
        if grammars:
            self._masks = MaskBuffer(max(graph_lines, 1), grammars.mask_words, device)
            logits = torch.empty(1, model.traits.vocab_size, dtype=torch.float32, device=device)
            self._masks(logits)  # compiles the kernel, even where no graph will have it
        masks = [self._masks] if self._masks else []
        self._plain = TableSampler(*self._parts, masks, writes=False)
        self._with_tables = TableSampler(
            *self._parts, [penalties, *rules, *masks, truncation], writes=True
        )
        self.capturable: Sequence[TokenSampler] = (self._plain, self._with_tables)
        # For a head's drafts. It has no penalties: `history` lacks the drafts before each.
        self.for_drafts = TableSampler(*self._parts, [truncation], writes=False)

    def clear(self) -> None:
        self._in_use[:], self._states[:], self._host_tokens[:] = False, None, None

    def apply(self, step: pb.Step) -> None:
        if released := list(step.released_rows):
            self._in_use[:, released], self._states[:, released] = False, None
            self._host_tokens[released] = None
        if step.new_rows:
            self._add_rows(step.new_rows)
        self.gumbel.apply(step)

    def for_graph(self, rows: Ints, width: int = 1) -> GraphPass | None:
        """If one of `capturable` serves these rows. Run it only through the result."""
        in_use = self._in_use[:, rows]
        if not in_use.any():
            return GraphPass(self._plain, width, self._masks, None)
        if in_use[self._is_eager].any():
            return None
        sampler = self._with_tables if in_use[self._has_table].any() else self._plain
        if not (self._grammars and self._masks and self.has_grammar(rows)):
            return GraphPass(sampler, width, self._masks, None)
        if len(rows) * width > self._masks.max_lines:
            return None
        at = self._processors.index(self._grammars)
        by_row = (np.flatnonzero(in_use[at]), self._states[at, rows], self._host_tokens[rows])
        return GraphPass(sampler, width, self._masks, GrammarRows(self._grammars, *by_row))

    def for_pass(
        self,
        rows: Ints,
        indices: Ints,
        output: ModelRunnerOutput,
        drafts: TokensInFlight | None = None,
    ) -> TokenSampler:
        """It serves any rows, once, outside graphs. Padding may follow them.

        `indices` are theirs in the step's result. It needs any `drafts` if `reads_host_tokens`.
        """
        in_use = self._in_use[:, rows]
        stages = [
            Stage(self._processors[i], np.flatnonzero(in_use[i]), self._states[i, rows])
            for i in np.flatnonzero(in_use.any(1))
        ]
        if not stages:
            return self.gumbel
        for index in self._first_token_only:  # so that the rows go on in graphs
            self._in_use[index, rows] = False
        report = PassReport(output, indices)
        return PassSampler(
            *self._parts, stages, self._host_tokens[rows], drafts, report, _ROWS_PER_CHUNK
        )

    def __call__(
        self, logits: Tensor, rows: Ints, indices: Ints, output: ModelRunnerOutput
    ) -> Tensor:
        """As `TokenSampler`, for any rows."""
        sampler = self.for_pass(rows, indices, output)
        sampled = sampler(logits, upload(rows, self._device))
        sampler.keep(sampled[:, :1])
        return sampled

    def reads_host_tokens(self, rows: Ints) -> npt.NDArray[np.bool_]:
        """Which rows have a processor that follows their tokens on the host."""
        return self._host_tokens[rows].astype(bool)

    def has_grammar(self, rows: Ints) -> bool:
        grammars = self._grammars
        return bool(grammars and self._in_use[self._processors.index(grammars), rows].any())

    def forced_tokens(self, rows: Ints) -> list[list[int]]:
        """What each row's grammar forces next. It waits for the pass that sampled last."""
        assert self._grammars is not None
        states = self._states[self._processors.index(self._grammars), rows]
        return [
            self._grammars.forced_tokens(state, tokens.output()) if state else []
            for state, tokens in zip(states, self._host_tokens[rows], strict=True)
        ]

    def _add_rows(self, new_rows: Sequence[pb.NewRow]) -> None:
        for new in new_rows:
            self._add_row(new)
        rows = np.array([new.row for new in new_rows], np.int64)
        for processor, states in zip(self._processors, self._states, strict=True):
            if isinstance(processor, TableProcessor):
                processor.write(rows, states[rows].tolist())

    def _add_row(self, new: pb.NewRow) -> None:
        used = []
        for index, processor in enumerate(self._processors):
            self._states[index, new.row] = state = processor.new_state(new)
            self._in_use[index, new.row] = state is not None
            used += [processor] * (state is not None)
        if any(processor.reads_history for processor in used):
            token_ids = upload(np.array(new.token_ids, np.int32), self._device)
            self.history[new.row, : len(token_ids)] = token_ids
        on_host = any(processor.reads_host_tokens for processor in used)
        self._host_tokens[new.row] = HostTokens(new) if on_host else None


def _of_encoder_decoder(
    traits: ModelTraits, history: Tensor
) -> tuple[list[Processor], list[TableProcessor]]:
    """Processors that no other model has: those for a row's first token only, and for all."""
    if tokens := traits.whisper_tokens:
        return [NoSpeechLogprob(tokens)], [WhisperRules(history, tokens)]
    if traits.is_encoder_decoder:
        return [], [GenerationRulesProcessor(history, counts_prompt=traits.rows_hold_one_text)]
    return [], []
