"""Multi-head latent attention (MLA), as DeepSeek V2 introduced it."""

from outrider_shard.layers.latent_attention.attention import LatentAttention, LatentProjections

__all__ = ["LatentAttention", "LatentProjections"]
