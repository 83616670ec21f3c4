"""The one decoder. A `DecoderSpec` says how it is put together."""

from collections.abc import Sequence

from torch import Tensor

from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.context import Batch, Loader
from outrider_shard.layers.embedding import Embedding, Head
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.norm import load_norm


class Layer:
    def __init__(self, loader: Loader) -> None:
        self._attention_norm = load_norm(loader, loader.spec.names.attention_norm)
        self.attention = SelfAttention(loader)
        self._mlp_norm = load_norm(loader, loader.spec.names.mlp_norm)
        self._mlp = MLP(loader)

    def __call__(
        self, x: Tensor, cos_sin: Tensor | None, batch: Batch, cache: Tensor, kept: Tensor | None
    ) -> Tensor:
        """Caches the KV of every token, and goes on with those that are `kept`; None is all."""
        attended = self.attention(self._attention_norm(x), cos_sin, batch, cache)
        if kept is not None:
            x, attended = x[kept], attended[kept]
        x = self.attention.output(attended, x)
        return self._mlp(self._mlp_norm(x), x)


class Decoder:
    def __init__(self, loader: Loader, rotary_table: Tensor | None) -> None:
        spec = loader.spec
        self._embedding = Embedding(loader)
        self._rotary_table = rotary_table
        self.layers = [
            Layer(loader.within(f"{spec.names.layers}.{i}")) for i in range(spec.layer_count)
        ]
        self.head = Head(loader, self._embedding)

    def __call__(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """The wanted tokens' hidden states, for `head`. Writes all tokens' KV to `caches`."""
        x = self._embedding(batch.tokens)
        cos_sin = None if self._rotary_table is None else self._rotary_table[batch.tokens.positions]
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, cos_sin, batch, cache, batch.wanted if layer is self.layers[-1] else None)
        return x
