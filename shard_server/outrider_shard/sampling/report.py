"""What logits processors report besides tokens: top logprobs, and errors."""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor

from outrider_kernels.transfer import download
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import Ints
from outrider_shard.batch.output import NO_TOKEN, ModelRunnerOutput

Finding = pb.TopLogprobs | str | None  # a string is the reason why the row cannot go on


class PassReport:
    """Collects findings at every position of a pass, and reports those whose token is kept."""

    def __init__(self, output: ModelRunnerOutput, indices: Ints) -> None:
        """`indices` are the rows' indices in the step's result."""
        self._output = output
        self._first_position = output.next_position
        self._indices = indices.tolist()
        self._sources: list[tuple[Ints, Callable[..., Finding], list[Tensor]]] = []

    def add(self, lines: Ints, find: Callable[..., Finding], *tensors: Tensor) -> None:
        """`find` will get an index in `lines`, and that line of each tensor as Python values."""
        self._sources.append((lines, find, [download(tensor) for tensor in tensors]))

    def close(self, token_ids: Tensor) -> None:
        """`token_ids` is [rows, positions], with `NO_TOKEN` after a rejected draft."""
        if self._sources:
            self._output.when_done(partial(self._fill, token_ids.shape[1]), token_ids)

    def _fill(self, width: int, token_ids: list[list[float]]) -> None:
        output = self._output
        for lines, find, copies in self._sources:
            columns: Iterable[list[object]] = [copy.tolist() for copy in copies]
            for at, (line, *values) in enumerate(zip(lines.tolist(), *columns, strict=True)):
                row, offset = divmod(line, width)
                finding = None if token_ids[row][offset] == NO_TOKEN else find(at, *values)
                if isinstance(finding, str):
                    output.fail_row(self._indices[row], self._first_position + offset, finding)
                elif finding is not None:
                    output.result.extras[self._indices[row]].top.append(finding)
