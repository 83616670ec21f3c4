"""The mixture-of-experts (MoE) layer."""

from outrider_shard.layers.moe.layer import FusedMoE

__all__ = ["FusedMoE"]
