"""What an encoder hands to each of its layers during one forward pass."""

from dataclasses import dataclass, field

from torch import Tensor

from outrider_shard.layers.forward_context import PositionFunction


@dataclass(slots=True)
class EncoderContext:
    """The sequences lie end to end, without padding between them."""

    starts: Tensor  # [sequences + 1]; tokens from the last entry on are a graph's padding
    by_position: dict[PositionFunction | None, Tensor] = field(default_factory=dict)
    lora_slots: Tensor | None = None
