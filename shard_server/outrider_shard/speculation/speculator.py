"""A pass with drafts: propose, verify, accept."""

from collections.abc import Callable

import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import ForwardBatch, InputBatch
from outrider_shard.batch.output import IntermediateTensors, ModelRunnerOutput
from outrider_shard.forward.draft_limits import draft_counts, max_draft_rows
from outrider_shard.forward.forward_pass import BufferSizes, ForwardPass
from outrider_shard.forward.graph_capture import GraphRecorder
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.sampler import Sampler
from outrider_shard.speculation.acceptance import Acceptance
from outrider_shard.speculation.draft_model import ModelDrafter
from outrider_shard.speculation.drafter import Drafter
from outrider_shard.speculation.forced_tokens import ForcedTokens
from outrider_shard.speculation.head_drafter import HeadDrafter
from outrider_shard.speculation.ngrams import NgramDrafter
from outrider_shard.speculation.verifier import VerifiedDrafts, VerifyGraph


def drafter_for(
    model: LoadedModel,
    input_batch: InputBatch,
    sampler: Sampler,
    sizes: BufferSizes,
    recorder: GraphRecorder,
) -> Drafter:
    if model.ranks.pp_rank or not model.draft_tokens:
        return Drafter()
    if model.draft:
        return ModelDrafter(model, input_batch, sizes, recorder)
    ngrams = NgramDrafter(model, input_batch, sampler.history)
    if model.draft_head:
        return HeadDrafter(model, input_batch, sampler.for_drafts, ngrams, sizes.page_counts[0])
    return ngrams


class Speculator:
    """Has a drafter propose tokens, and the target verify them. The host waits for neither."""

    def __init__(
        self,
        target: ForwardPass,
        drafter: Drafter,
        sampler: Sampler,
        sizes: BufferSizes,
        recorder: GraphRecorder,
    ) -> None:
        """`target` must have the drafter's `observe`."""
        model = target.model
        self._target = target
        self._drafter = drafter
        self._sampler = sampler
        self._acceptance = Acceptance(model, target.input_batch, sampler)
        self._counts = draft_counts(model)
        self._sizes = sorted(size for size in sizes.graph_rows if size <= max_draft_rows(model))
        shapes = [(size, count) for size in self._sizes[::-1] for count in self._counts[::-1]]
        self._graphs: dict[tuple[int, int], VerifyGraph] = {}
        for shape in shapes:
            self._graphs[shape] = graph = VerifyGraph(target, *shape, recorder)
            if model.ranks.is_last_pp_rank:
                self._acceptance.capture(graph.output, recorder)
        drafter.set_up(target.caches, shapes, recorder)

    def clear(self) -> None:
        self._acceptance.clear()
        self._drafter.clear()

    def apply(self, step: pb.Step) -> None:
        self._acceptance.apply(step)
        self._drafter.apply(step)

    def receive(self, drafts: Tensor) -> None:
        """Take the next pass's drafts from the stage before."""
        self._target.input_batch.drafts[: len(drafts), : drafts.shape[1]] = drafts

    def before_plain_pass(self, batch: ForwardBatch) -> None:
        """Call it before a pass with no drafts."""
        self._acceptance.sync_lengths()
        self._drafter.before_plain_pass(batch)

    def verify(
        self, batch: ForwardBatch, on_prompt_states: Callable[[Tensor], None] | None
    ) -> tuple[Tensor | None, VerifiedDrafts]:
        """Proposes, and runs the target. Also gives the hidden state of each chunk's last token."""
        drafts, graph = self._propose(batch)
        self._acceptance.before_forward(batch.decoding, drafts)
        if graph:
            return None, graph.run(batch.decoding)
        hidden, attention = self._target.run_mixed(batch, on_prompt_states)
        chunks, rows = len(batch.prefilling), upload(batch.decoding, drafts.device)
        advances = torch.ones_like(rows)
        verified = VerifiedDrafts(hidden[chunks:], drafts, rows, advances, attention, False)
        return hidden[:chunks] if chunks else None, verified

    def accept(
        self, verified: VerifiedDrafts, batch: ForwardBatch, output: ModelRunnerOutput
    ) -> None:
        """Gives each decoding row its accepted drafts, and one more token."""
        self._acceptance(verified, batch.decoding, len(batch.prefilling), output)

    def run_early_stage(self, batch: ForwardBatch) -> IntermediateTensors:
        """The pass on a pipeline stage before the last. It does not advance the decoding rows."""
        drafts, graph = self._propose(batch)
        if graph:
            hidden = graph.run(batch.decoding).hidden[: batch.token_count]
        else:
            hidden = self._target.all_hidden_states(batch)
        return IntermediateTensors(hidden, drafts)

    def _propose(self, batch: ForwardBatch) -> tuple[Tensor, VerifyGraph | None]:
        """The drafts, and the graph that verifies them unless the batch needs a mixed pass."""
        rows, count = len(batch.decoding), batch.draft_tokens
        if count not in self._counts:
            raise ValueError(f"the shard does not offer {count} drafts")
        self._acceptance.sync_lengths()
        size = next((size for size in self._sizes if size >= rows), None)
        model, drafts = self._target.model, self._target.input_batch.drafts[:rows, :count]
        # With pipeline stages, the first drafts and only the last has the grammars.
        if model.ranks.pp_size == 1 and self._sampler.has_grammar(batch.decoding):
            forced = ForcedTokens(model, self._sampler, batch)
            self._drafter.propose_with(forced, batch, size, drafts)
        else:
            self._drafter.propose(batch, size)
        graph = self._graphs[size, count] if size and not len(batch.prefilling) else None
        return drafts, graph
