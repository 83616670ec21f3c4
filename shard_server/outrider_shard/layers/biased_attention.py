"""Causal self-attention with a bias by relative position, as in T5's decoder."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.module import BuildContext


class BiasedSelfAttention(SelfAttention):
    """All of a model's self-attention layers must be of this class, or none."""

    def __init__(
        self, build: BuildContext, hidden_size: int, *, bias: Callable[[], Tensor], **settings: Any
    ) -> None:
        """Once loaded, `bias` gives the table of this rank's heads that `relative_bias` reads."""
        super().__init__(replace(build, fp8_cache=None), hidden_size, **settings)
        self.attention_spec = replace(self.attention_spec, has_relative_bias=True)
        self.cache = self.cache._replace(kernel_spec=self.attention_spec)
        self._bias = bias

    def attend_cached(self, queries: Tensor, batch: ModelInput, cache: Tensor) -> Tensor:
        attended = queries.new_empty(queries.shape)
        for span, planned in batch.kernels(self.cache_spec):
            planned.run_biased(queries[span], cache, attended[span], self._bias())
        return attended
