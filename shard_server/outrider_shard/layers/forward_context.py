"""What a model hands to each of its layers during one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from outrider_shard.layers.model_input import InputTokens, ModelInput

# Such as RoPE's angles. A pass calls each just once.
PositionFunction = Callable[[InputTokens], Tensor]


@dataclass(slots=True)
class ForwardContext:
    """One object serves a whole pass. The model sets a layer's caches and `output_indices`."""

    batch: ModelInput
    by_position: dict[PositionFunction | None, Tensor]
    lora_slots: Tensor | None  # which tokens have which adapter, if the model has any
    output_lora_slots: Tensor | None
    cache: Tensor = field(init=False)
    caches: Sequence[Tensor] = field(init=False)  # of a layer that has several, `cache` first
    side_cache: Tensor = field(init=False)  # of a layer with an indexer or an n-gram embedding
    per_layer_inputs: Tensor = field(init=False)  # of a model with per-layer embeddings
    selected_slots: Tensor = field(init=False)  # by the last indexer over a latent cache
    output_indices: Tensor | None = None  # in the last layer with a cache: the tokens that it gives
    aux_hidden: list[Tensor] = field(default_factory=list)  # as in `ModelOutput`

    def prune(self, x: Tensor) -> Tensor:
        """The wanted rows of [tokens, ...]. Attention calls it once it has cached every token."""
        if self.output_indices is None:
            return x
        self.lora_slots = self.output_lora_slots
        return x[self.output_indices]
