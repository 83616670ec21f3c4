"""From an encoder's token ids to its first hidden states."""

import torch
from torch import Tensor

from outrider_shard.layers.embedding import VocabParallelEmbedding
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import LayerNorm
from outrider_shard.weights.readers import Weights


class LearnedEmbeddings(Module):
    """BERT's: the norm of the sum of a token's embedding, its position's and any of its type."""

    def __init__(
        self,
        build: BuildContext,
        vocab_size: int,
        hidden_size: int,
        eps: float,
        *,
        positions: int,
        token_types: int = 0,
        padding_id: int | None = None,
    ) -> None:
        """With a `padding_id`, as in RoBERTa, positions count from the number after it."""
        self.max_positions = positions - (0 if padding_id is None else padding_id + 1)
        check_positive(max_positions=self.max_positions)
        self.words = VocabParallelEmbedding(build.at("word_embeddings"), vocab_size, hidden_size)
        self.positions = Parameter(build.name("position_embeddings.weight"), positions, hidden_size)
        types = Parameter(build.name("token_type_embeddings.weight"), token_types, hidden_size)
        self.types = types if token_types else None
        self.norm = LayerNorm(build.at("LayerNorm"), hidden_size, eps)
        self._padding_id, self._ops = padding_id, build.ops

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        for table in filter(None, (self.positions, self.types)):
            table.fill(self._ops.pack(table.read(weights)))

    def __call__(self, ids: Tensor, positions: Tensor, token_types: Tensor) -> Tensor:
        if self._padding_id is not None:
            positions = _after_padding_id(ids, positions, self._padding_id)
        x = self.words.lookup(ids)
        if self.types:
            x.add_(self._ops.embed(token_types, self.types.data))
        return self.norm(x, self._ops.embed(positions, self.positions.data)).x


def _after_padding_id(ids: Tensor, positions: Tensor, padding_id: int) -> Tensor:
    """A text may itself hold padding tokens. They have their own position, and do not count."""
    counts = (ids != padding_id).long()
    totals = counts.cumsum(0)
    firsts = torch.arange(len(ids), device=ids.device) - positions
    return (totals - (totals - counts)[firsts]) * counts + padding_id
