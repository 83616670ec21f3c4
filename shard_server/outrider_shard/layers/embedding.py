"""From token ids to hidden states, and back to logits. Ranks split the vocabulary."""

from torch import Tensor

from outrider_kernels.fast_paths import FastPath
from outrider_kernels.ops import Ops, PackedWeight, SoftCap
from outrider_kernels.quantized import FP4_BLOCKS
from outrider_shard.layers.model_input import NO_FEATURE, InputTokens
from outrider_shard.layers.module import (
    BuildContext,
    Module,
    Parameter,
    check_positive,
    needs_restart,
)
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.quantization.rounding import round_to_nearest
from outrider_shard.quantization.unpacked import to_kernel_layout
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split

_MATRIX_NAMES = ("weight", "qweight", "weight_packed")
_ROUNDED_ROWS = 4096  # at a time, since rounding takes several copies in float32


class VocabParallelEmbedding(Module):
    """Token embeddings times `scale`, or images' features, plus any learned position embeddings."""

    def __init__(
        self,
        build: BuildContext,
        vocab_size: int,
        hidden_size: int,
        *,
        scale: float = 1.0,
        norm: RMSNorm | None = None,
        positions: Parameter | None = None,
    ) -> None:
        """`norm` is for the token embeddings alone."""
        check_positive(vocab_size=vocab_size, hidden_size=hidden_size)
        self.weight = Parameter(build.name("weight"), vocab_size, hidden_size)
        self.norm, self.positions = norm, positions
        self._ids = build.ranks.tp_range(vocab_size)
        self._ops, self._ranks = build.ops, build.ranks
        self._scale = scale

    def load_weights(self, weights: Weights) -> None:
        self.weight.fill(self._ops.pack(self.weight.read(weights, self._ids)))
        if self.positions:
            self.positions.fill(self.positions.read(weights))
        super().load_weights(weights)

    def lookup(self, ids: Tensor) -> Tensor:
        """The token embeddings alone, times `scale`, as a new tensor."""
        if self._ranks.tp_size == 1:
            x = self._ops.embed(ids, self.weight.data)
        else:
            local = ids - self._ids.start
            clamped = local.clamp(0, len(self._ids) - 1)
            x = self._ops.embed(clamped, self.weight.data) * (clamped == local)[:, None]
            x = self._ranks.all_reduce(x)
        return _scaled(x, self._scale)

    def __call__(self, tokens: InputTokens) -> Tensor:
        x = self.lookup(tokens.ids)
        if self.norm:
            x = self._ops.rms_norm(x, self.norm.kernel_args)
        if tokens.images is not None:
            features, slots, _ = tokens.images
            x = x.where(slots[:, None] == NO_FEATURE, features[slots, : x.shape[1]])
        return x if self.positions is None else x + self.positions.data[tokens.positions]


class LMHead(Module):
    """The logits, times `scale` and then soft-capped."""

    def __init__(
        self,
        build: BuildContext,
        embedding: Parameter,
        *,
        tied: bool,
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        """If `tied`, it shares the `embedding`, or has a copy if another stage holds that."""
        check_positive(logit_softcap=softcap)
        self._embedding = embedding
        self._separate = Parameter(build.name("weight"), *embedding.shape)
        self.weight = embedding if tied and build.ranks.pp_rank == 0 else self._separate
        self._tied, self._is_loaded = tied, False
        self._scale, self._softcap = scale, SoftCap(softcap, scale) if softcap else None
        self._build, self._ops, self._ranks = build, build.ops, build.ranks

    def load_weights(self, weights: Weights) -> None:
        build, (vocab_size, hidden_size) = self._build, self.weight.shape
        ids, stored = Split(vocab_size, self._ranks.tp_range(vocab_size)), None
        if not self._tied or any(build.name(name) in weights for name in _MATRIX_NAMES):
            part = MatrixSlice(build.prefix, ids, Split.whole(hidden_size))
            stored = to_kernel_layout(build.quant_method.read_slice(weights, part, exact=True))
        # As in transformers, a stored head that differs wins over the config's tying.
        if self.weight is self._embedding and not (
            stored is None
            or (isinstance(stored, Tensor) and stored.equal(self.weight.read(weights, ids.part)))
        ):
            if self._is_loaded:
                raise needs_restart(f"{build.prefix} is no longer tied to the embedding")
            self.weight = self._separate
        if self.weight is self._separate:
            matrix = self._embedding.read(weights, ids.part) if stored is None else stored
            self.weight.fill(self._ops.pack(matrix))
        self._is_loaded = True

    def __call__(self, x: Normed) -> Tensor:
        return self.logits(x, self.weight.data, self._ops)

    def logits(self, x: Normed, matrix: PackedWeight, ops: Ops) -> Tensor:
        """With a `matrix` that stands in for this rank's part of its own."""
        if self._softcap:
            logits = ops.capped_logits(*x, matrix, self._softcap)
        else:
            logits = _scaled(ops.logits(*x, matrix), self._scale)
        return self._ranks.all_gather_columns(logits, self.weight.shape[0])


class DraftLMHead(Module):
    """An LM head for drafts. With its fast path it reads an NVFP4 copy, of 28% the size.

    It does not own the `lm_head`, whose weights must be loaded before its own.
    """

    def __init__(self, build: BuildContext, lm_head: LMHead) -> None:
        self._lm_head, self._ops = lm_head, build.ops
        self._copy = Parameter(lm_head.weight.name, *lm_head.weight.shape)
        has_whole_blocks = lm_head.weight.shape[1] % FP4_BLOCKS["nvfp4"] == 0
        self._rounds = FastPath.DRAFT_LM_HEAD in build.fast_paths and has_whole_blocks

    def load_weights(self, weights: Weights) -> None:
        matrix = self._lm_head.weight.data
        if self._rounds and isinstance(matrix, Tensor):  # otherwise it is quantized already
            parts = [round_to_nearest(rows, "nvfp4") for rows in matrix.split(_ROUNDED_ROWS)]
            self._copy.fill(self._ops.pack(to_kernel_layout(*parts)))

    def __call__(self, x: Normed) -> Tensor:
        weight = self._lm_head.weight if self._copy.data is None else self._copy
        return self._lm_head.logits(x, weight.data, self._ops)


def scale_logits(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    """Scales the logits and soft-caps them, in place."""
    return _scaled(logits, scale) if cap is None else SoftCap(cap, scale).apply(logits)


def _scaled(x: Tensor, scale: float) -> Tensor:
    """In place, and free for the many models whose scale is 1."""
    return x if scale == 1 else x.mul_(scale)
