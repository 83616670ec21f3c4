"""The mixture-of-experts (MoE) layer."""

from outrider_kernels.ops import Activation, TopKRouting
from outrider_shard.layers.moe.checkpoint import MoELayout
from outrider_shard.layers.moe.deepseek import deepseek_moe
from outrider_shard.layers.moe.layer import FusedMoE

__all__ = ["Activation", "FusedMoE", "MoELayout", "TopKRouting", "deepseek_moe"]
