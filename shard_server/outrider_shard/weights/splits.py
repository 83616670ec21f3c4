"""Which part of a stored matrix a rank has under tensor parallelism."""

from collections.abc import Sequence
from typing import NamedTuple


class Split(NamedTuple):
    """A dimension, and this rank's part of it."""

    size: int
    part: range
    order: list[int] | None = None  # in which the part is taken, perhaps not all of it

    @classmethod
    def whole(cls, size: int) -> "Split":
        return cls(size, range(size))

    @classmethod
    def of_heads(
        cls, count: int, heads: range, dim: int, order: Sequence[int] | None = None
    ) -> "Split":
        """`order` is for each head."""
        whole = cls(count * dim, range(heads.start * dim, heads.stop * dim))
        if order is None or list(order) == list(range(dim)):
            return whole
        return whole._replace(order=[head * dim + at for head in range(len(heads)) for at in order])

    def within(self, window: range) -> "Split":
        """The same part of a dimension that is cut to `window`."""
        part = range(self.part.start - window.start, self.part.stop - window.start)
        return Split(len(window), part, self.order)

    @property
    def taken(self) -> int:
        return len(self.order or self.part)

    @property
    def within_part(self) -> slice | list[int]:
        return self.order or slice(None)

    @property
    def within_whole(self) -> slice | list[int]:
        if self.order is None:
            return slice(self.part.start, self.part.stop)
        return [self.part[at] for at in self.order]


class MatrixSlice(NamedTuple):
    """A rank's rows and columns of the stored matrix with this name."""

    name: str
    outputs: Split
    inputs: Split
    transposed: bool = False  # it is stored as [inputs, outputs]

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs.size, self.inputs.size
