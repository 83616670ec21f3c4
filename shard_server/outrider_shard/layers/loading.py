"""What layers are given to load their weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from outrider_kernels.lora import LoRASlots
from outrider_kernels.ops import Ops
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.splits import Piece
from outrider_shard.lora.sites import Sites
from outrider_shard.models.spec import DecoderSpec
from outrider_shard.quantization.matrices import Matrices
from outrider_shard.quantization.unpacked import Readable, cut
from outrider_shard.weights.readers import Weights


@dataclass(frozen=True)
class Loader:
    spec: DecoderSpec
    matrices: Matrices
    ranks: ParallelState
    ops: Ops
    sites: Sites | None = None
    fp8_cache: torch.dtype | None = None
    prefix: str = ""

    @property
    def weights(self) -> Weights:
        return self.matrices.weights

    def within(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        return self.weights.read(self.prefix + name, shape, *part)

    def read_matrix(self, piece: Piece, *, may_round: bool = True) -> Readable:
        name, outputs, inputs = piece
        options = {"transposed": self.spec.names.transposed, "may_round": may_round}
        part = self.matrices.read(
            self.prefix + name, piece.shape, outputs.part, inputs.part, **options
        )
        return cut(part, outputs.within_part)

    def adapters(self, pieces: Sequence[Piece]) -> LoRASlots | None:
        """For the product of these pieces, if any adapter may add to it."""
        named = [piece._replace(name=self.prefix + piece.name) for piece in pieces]
        return self.sites.open(named) if self.sites else None
