"""Linear attention by the gated delta rule. It keeps a state in place of keys and values."""

from itertools import accumulate

import torch
from torch import Tensor

from outrider_kernels.linear_attention import CONV_KERNEL_SIZE, DeltaRuleSpec, DeltaRuleWeights
from outrider_shard.layers.attention import share_heads
from outrider_shard.layers.cache_spec import LayerCache, StateCacheSpec
from outrider_shard.layers.linear import load_column_parallel, load_row_parallel
from outrider_shard.layers.loading import Loader
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.norm import Normed
from outrider_shard.layers.splits import Split

_INPUTS = (*["in_proj_qkv"] * 3, "in_proj_z", "in_proj_b", "in_proj_a")


class LinearAttention:
    def __init__(self, loader: Loader, spec: StateCacheSpec) -> None:
        self.cache_spec, loader = spec, loader.within(loader.spec.names.linear_attention)
        own_values, own_keys = share_heads(spec.value_heads, spec.key_heads, loader.ranks)
        self.attention_spec = heads = DeltaRuleSpec(
            len(own_keys), len(own_values), spec.key_dim, spec.value_dim
        )
        self.cache = LayerCache(
            spec, heads, heads.cache_shape, torch.float32, loader.weights.device
        )

        keys = Split.of_heads(spec.key_heads, own_keys, spec.key_dim)
        values = Split.of_heads(spec.value_heads, own_values, spec.value_dim)
        each = Split(spec.value_heads, own_values)
        outputs = [keys, keys, values, values, each, each]
        self._input = load_column_parallel(loader, _INPUTS, outputs, bias=False)
        self.output = load_row_parallel(loader, "out_proj", values, bias=False)

        *starts, channels = accumulate((split.size for split in outputs[:3]), initial=0)
        stored = loader.read("conv1d.weight", (channels, 1, CONV_KERNEL_SIZE))[:, 0]
        taps = [stored[at:][list(own.part)] for at, own in zip(starts, outputs, strict=False)]
        self._parameters = DeltaRuleWeights(
            taps=torch.cat(taps).T.float().contiguous(),
            rates=loader.read("A_log", (each.size,), each.part).float().exp(),
            biases=loader.read("dt_bias", (each.size,), each.part).float(),
            gains=loader.read("norm.weight", (spec.value_dim,)).float(),
            eps=loader.spec.norm_eps,
        )

    def __call__(
        self,
        normed: Normed,
        cos_sin: Tensor | None,
        slots: Tensor | None,
        batch: ModelInput,
        cache: Tensor,
    ) -> Tensor:
        projected = self._input(normed, slots)
        out = projected.new_empty(len(projected), self.attention_spec.channels[-1])
        for span, rule in batch.kernels(self.cache_spec):
            rule.run(projected[span], self._parameters, cache, out[span])
        return out
