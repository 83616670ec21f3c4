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
        self,
        x: Tensor,
        residual: Tensor | None,
        cos_sin: Tensor | None,
        batch: Batch,
        cache: Tensor,
    ) -> tuple[Tensor, Tensor]:
        x, residual = self._attention_norm(x, residual)
        x = self.attention(x, cos_sin, batch, cache)
        x, residual = self._mlp_norm(x, residual)
        return self._mlp(x), residual


class Decoder:
    def __init__(self, loader: Loader, rotary_table: Tensor | None) -> None:
        spec = loader.spec
        self._embedding = Embedding(loader)
        self._rotary_table = rotary_table
        self.layers = [
            Layer(loader.within(f"{spec.names.layers}.{i}")) for i in range(spec.layer_count)
        ]
        self._norm = load_norm(loader, spec.names.final_norm)
        self.head = Head(loader, self._embedding)

    def __call__(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """[tokens, hidden_size], ready for `head`. Writes the tokens' KV to `caches`."""
        x = self._embedding(batch.tokens)
        cos_sin = None if self._rotary_table is None else self._rotary_table[batch.tokens.positions]
        residual = None
        for layer, cache in zip(self.layers, caches, strict=True):
            x, residual = layer(x, residual, cos_sin, batch, cache)
        return self._norm(x, residual)[0]
