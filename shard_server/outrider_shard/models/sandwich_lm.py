"""The base of architectures with sandwich norms: one before each block, and one after it."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.models.causal_lm import CausalLM, DecoderLayer


class SandwichLayer(DecoderLayer):
    """Attention and then the MLP. One kernel does both norms between two blocks, and the add."""

    input_layernorm: RMSNorm
    self_attn: SelfAttention

    def __init__(
        self,
        config: Any,
        build: BuildContext,
        self_attn: SelfAttention,
        mlp: MLP,
        *,
        offset: float = 0,
        post_norm_eps: float | None = None,
    ) -> None:
        """`offset` is that of every norm's weight."""
        eps = config.rms_norm_eps
        post_eps = eps if post_norm_eps is None else post_norm_eps

        def norm(name: str, eps: float) -> RMSNorm:
            return RMSNorm(build.at(f"{name}_layernorm"), config.hidden_size, eps, offset=offset)

        self.input_layernorm = norm("input", eps)
        self.self_attn = self_attn
        self.post_attention_norm = norm("post_attention", post_eps)
        self.pre_mlp_norm = norm("pre_feedforward", eps)
        self.mlp = mlp
        self.post_mlp_norm = norm("post_feedforward", post_eps)

    def __call__(  # type: ignore[override]
        self, hidden: Tensor, x: Normed, ctx: ForwardContext, next_norms: Sequence[RMSNorm]
    ) -> tuple[Tensor, list[Normed]]:
        """`x` is `hidden` under `input_layernorm`. Also gives the result under `next_norms`."""
        attended = Normed(self.self_attn(x, ctx, residual=None))
        hidden = ctx.prune(hidden)
        (x,) = self.post_attention_norm.add_to(hidden, attended, then=[self.pre_mlp_norm])
        y = Normed(self.mlp(x, ctx, residual=None))
        return hidden, self.post_mlp_norm.add_to(hidden, y, then=next_norms)


class SandwichLM(CausalLM):
    """Each layer norms the next one's input."""

    def __init__(self, config: Any, build: BuildContext, **options: Any) -> None:
        super().__init__(config, build, **options)
        self._layers = cast(list[SandwichLayer], self.layers)
        self._next_norms = [*([layer.input_layernorm] for layer in self._layers[1:]), []]
        self._pruning_layer = self._layers[-1]  # the last that writes to a cache

    def run_layers(self, hidden: Tensor, ctx: ForwardContext, caches: Sequence[Tensor]) -> Tensor:
        inputs, outputs = [self._layers[0].input_layernorm(hidden)], ctx.batch.output_indices
        layers = zip(self._layers, caches, self._next_norms, strict=True)
        for depth, (layer, cache, norms) in enumerate(layers):
            if depth in self.aux_layers:
                ctx.aux_hidden.append(hidden.clone())
            ctx.cache, ctx.output_indices = cache, outputs if layer is self._pruning_layer else None
            hidden, inputs = layer(hidden, inputs[0], ctx, norms)
        if len(self.layers) in self.aux_layers:
            ctx.aux_hidden.append(hidden)
        return hidden
