"""Bidirectional self-attention, which needs no KV cache."""

from collections.abc import Collection, Sequence

from torch import Tensor

from outrider_shard.layers.attention import share_heads
from outrider_shard.layers.encoder.context import EncoderContext
from outrider_shard.layers.encoder.relative_bias import RelativePositionBias
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import BuildContext, Module, check_positive
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.layers.rotary import RotaryEmbedding
from outrider_shard.weights.splits import Split


class EncoderAttention(Module):
    """Each token attends to its whole sequence, or to a window of it."""

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        *,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        scale: float | None = None,
        window: int | None = None,
        rope: RotaryEmbedding | None = None,
        relative_bias: RelativePositionBias | None = None,
        qk_norms: tuple[RMSNorm, RMSNorm] | None = None,
        qkv_bias: bool = False,
        unbiased: Collection[str] = (),
        output_bias: bool = False,
        qkv_names: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
        output_name: str = "o_proj",
    ) -> None:
        """`window` is how far a token sees to either side. `qk_norms` norm each head before RoPE.

        Layers share a `relative_bias`, so the model owns and loads it. The same name thrice in
        `qkv_names` is a fused matrix.
        """
        check_positive(query_heads=num_heads, kv_heads=num_kv_heads, head_dim=head_dim)
        check_positive(window=window)
        kv_heads, head_dim = num_kv_heads or num_heads, head_dim or hidden_size // num_heads
        if num_heads % kv_heads:
            raise ValueError("its attention heads are no multiple of its key-value heads")
        assert rope is None or rope.head_order == list(range(head_dim)), "no head is reordered"
        heads = share_heads(num_heads, kv_heads, build.ranks)
        queries = Split.of_heads(num_heads, heads.query, head_dim)
        keys = Split.of_heads(kv_heads, heads.kv, head_dim)
        outputs = list(zip(qkv_names, (queries, keys, keys), strict=True))
        self.qkv_proj = ColumnParallelLinear(
            build, "qkv_proj", hidden_size, outputs, bias=qkv_bias, unbiased=unbiased
        )
        self.o_proj = RowParallelLinear(build, output_name, queries, hidden_size, bias=output_bias)
        self.qk_norms = list(qk_norms or ())
        self.cos_sin = rope.cos_sin if rope else None
        self._head_counts = [len(heads.query), len(heads.kv), len(heads.kv)]
        self._head_dim, self._scale = head_dim, scale or head_dim**-0.5
        self._window, self._relative_bias, self._ops = window, relative_bias, build.ops

    def __call__(self, x: Normed, ctx: EncoderContext, *, residual: Tensor | None) -> Tensor:
        """residual + attention(x), in place; without a residual, attention(x) as a new tensor."""
        qkv = self.qkv_proj(x, ctx.lora_slots).unflatten(1, (-1, self._head_dim))
        queries, keys, values = qkv.split_with_sizes(self._head_counts, 1)
        cos_sin = ctx.by_position[self.cos_sin] if self.cos_sin else None
        if self.qk_norms:
            queries = self._ops.rope(queries, cos_sin, self.qk_norms[0].kernel_args)
            keys = self._ops.rope(keys, cos_sin, self.qk_norms[1].kernel_args)
        elif cos_sin is not None:
            rotated = self._ops.rope(qkv[:, : -values.shape[1]], cos_sin)
            queries, keys = rotated.split_with_sizes(self._head_counts[:2], 1)
        bias = self._relative_bias.table if self._relative_bias else None
        attended = self._ops.encoder_attention(
            queries, keys, values, ctx.starts, self._scale, self._window, bias
        )
        return self.o_proj(attended, residual, ctx.lora_slots)
