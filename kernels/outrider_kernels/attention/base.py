"""What every attention back end takes and gives."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor


@dataclass(frozen=True)
class Geometry:
    query_heads: int
    kv_heads: int
    head_dim: int
    page_tokens: int
    max_row_pages: int
    scale: float
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Sequences:
    """The sequences of one pass. Each one's queries follow the tokens that it has computed."""

    page_table: Tensor  # [all rows, pages], int32
    computed_tokens: Tensor  # [all rows]
    rows: Tensor  # [sequences]: indices into the two above
    query_starts: Tensor  # [sequences + 1]
    # On the host, for back ends that plan there. Both are [sequences].
    query_counts: npt.NDArray[np.int64]
    kv_counts: npt.NDArray[np.int64]  # computed tokens plus queries


class Attention(Protocol):
    """Causal attention over paged KV: planned once a step, run once a layer."""

    def plan(self, sequences: Sequences) -> None: ...

    def run(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        """Attend to `cache`, which already holds the queries' own keys and values.

        queries, out: [tokens, query_heads, head_dim]; only `out` must be contiguous.
        cache: [2, pages, page_tokens, kv_heads, head_dim]. Slots never written may hold NaN.
        """


class Backend(Protocol):
    name: ClassVar[str]
    supports_graphs: ClassVar[bool]

    def prefill(self) -> Attention:
        """For any number of queries a sequence."""

    def decode(self, graph_rows: int | None = None) -> Attention:
        """For one query a sequence.

        With `graph_rows`, `run` can be captured in a CUDA graph and `plan` called between
        replays, always with that many sequences in the same device tensors.
        """


class UnavailableError(Exception):
    """A back end cannot serve this model here; the message says why."""
