"""A learned bias of attention scores by the distance from query to key, as in T5 and MPNet."""

import math

import torch
from torch import Tensor

from outrider_shard.layers.attention import share_heads
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.weights.readers import Weights


class RelativePositionBias(Module):
    """Distances fall into buckets: one each for the nearest, then logarithmically wider ones."""

    def __init__(
        self,
        build: BuildContext,
        num_heads: int,
        *,
        num_buckets: int,
        max_distance: int,
        bidirectional: bool = True,
    ) -> None:
        check_positive(num_buckets=num_buckets, max_distance=max_distance)
        self.weight = Parameter(build.name("weight"), num_buckets, num_heads)
        self._heads = share_heads(num_heads, num_heads, build.ranks).query
        self._max_distance, self._bidirectional = max_distance, bidirectional

    def load_weights(self, weights: Weights) -> None:
        count, reach = self.weight.shape[0], self._max_distance
        stored = self.weight.read(weights, range(count), self._heads)
        offsets = torch.arange(-reach, reach + 1)
        if self._bidirectional:  # later keys have the second half of the buckets
            buckets = _buckets(offsets.abs(), count // 2, reach) + (offsets > 0) * (count // 2)
        else:
            buckets = _buckets((-offsets).clamp(min=0), count, reach)
        self.weight.fill(stored[buckets.to(stored.device)].T.float().contiguous())

    @property
    def table(self) -> Tensor:
        """[this rank's heads, 2 * max_distance + 1], by the key's position less the query's."""
        table: Tensor = self.weight.data
        return table


def _buckets(distances: Tensor, count: int, max_distance: int) -> Tensor:
    """In float32, as the models were trained: rounding decides where a bucket begins."""
    exact = count // 2
    share = (distances.clamp(min=exact).float() / exact).log() / math.log(max_distance / exact)
    wide = exact + (share * (count - exact)).long()
    return torch.where(distances < exact, distances, wide.clamp(max=count - 1))
