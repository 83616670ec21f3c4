"""The interface of a draft token proposer."""

from collections.abc import Sequence

from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import ForwardBatch


class Drafter:
    """Proposes draft tokens. They may be any: drafts change the speed, and never the output.

    This base class keeps nothing and proposes nothing. It stands in where speculation is off.
    """

    blocks: Sequence[Tensor] = ()  # as in `KVCachePool`, if it keeps anything in group 0's pages

    def clear(self) -> None:
        """Forget every row."""

    def apply(self, step: pb.Step) -> None:
        """Take note of the step's changes to the rows."""

    def before_plain_pass(self, batch: ForwardBatch) -> None:
        """The target model is about to run this batch, with no drafts."""

    def receive(self, drafts: Tensor) -> None:
        """Take the next pass's drafts from the stage before."""

    def prepare(self, batch: ForwardBatch, count: int) -> None:
        """Queue whatever `drafts` needs for these rows."""

    def drafts(self, rows: Tensor, count: int) -> Tensor:
        """[rows, count]: what follows each row's last token.

        It is captured in the graph that verifies them, whose rows may end in padding.
        """
        raise NotImplementedError
