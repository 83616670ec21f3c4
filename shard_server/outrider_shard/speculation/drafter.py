"""The interface of what guesses tokens."""

from collections.abc import Sequence

from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import ForwardBatch


class Drafter:
    """A guess may be any token: it changes the speed, and never the output.

    This one keeps nothing and cannot guess. It stands in where there is no speculation.
    """

    blocks: Sequence[Tensor] = ()  # as in `Pool`, if it keeps anything in the full group's pages

    def clear(self) -> None:
        """Forget every row."""

    def apply(self, step: pb.Step) -> None:
        """Take note of the step's changes to the rows."""

    def before_plain_pass(self, batch: ForwardBatch) -> None:
        """The model is about to do this pass, with no drafts."""

    def receive(self, drafts: Tensor) -> None:
        """Take the next pass's drafts from the stage before."""

    def prepare(self, batch: ForwardBatch, count: int) -> None:
        """Queue whatever `drafts` needs for these rows."""

    def drafts(self, rows: Tensor, count: int) -> Tensor:
        """[rows, count]: what follows each row's last token.

        It is captured in the graph that checks them, whose rows may end in padding.
        """
        raise NotImplementedError
