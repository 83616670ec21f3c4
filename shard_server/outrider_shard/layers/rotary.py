"""The angles of rotary position embedding."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from outrider_shard.errors import StartupError
from outrider_shard.models.spec import DecoderSpec

# The other types change their angles as a sequence grows, which would spoil cached keys.
_FIXED_SCALINGS = ("linear", "llama3", "yarn")


def rotary_table(config: Any, spec: DecoderSpec, device: torch.device) -> Tensor:
    """[max_positions, head_dim] in float32: the cosines, then the sines."""
    settings = config.rope_parameters
    if settings.get("partial_rotary_factor", 1.0) != 1.0:
        raise StartupError("config.json sets partial_rotary_factor, which is not supported")
    if (kind := settings["rope_type"]) == "default":
        exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
        frequencies, magnitude = 1.0 / settings["rope_theta"] ** exponents, 1.0
    elif kind in _FIXED_SCALINGS:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    else:
        raise StartupError(f"config.json sets the RoPE type {kind!r}, which is not supported")
    positions = torch.arange(spec.max_positions, dtype=torch.float32, device=device)
    angles = torch.outer(positions, frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude
