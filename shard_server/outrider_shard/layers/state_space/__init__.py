"""Mixers that keep a state of a fixed size in place of keys and values."""

from outrider_shard.layers.state_space.mamba import MambaMixer
from outrider_shard.layers.state_space.mamba2 import Mamba2Mixer
from outrider_shard.layers.state_space.mixer import StateSpaceMixer
from outrider_shard.layers.state_space.short_conv import ShortConv

__all__ = ["Mamba2Mixer", "MambaMixer", "ShortConv", "StateSpaceMixer"]
