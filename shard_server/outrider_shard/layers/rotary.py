"""Rotary position embedding (RoPE): its angles, and the order of channels that it needs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.forward_context import PositionFunction
from outrider_shard.layers.model_input import InputTokens
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.rope_settings import settings_by_key

_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")
_MAX_TABLE_VALUES = 1 << 24  # a table saves a few small kernels a pass


class RotaryEmbedding(NamedTuple):
    """The kernels rotate a head's first half against its second.

    Partial and interleaved RoPE become that once the query and key projections are loaded with
    each head's channels in `head_order`, which changes no attention score.
    """

    cos_sin: PositionFunction  # [tokens, head_dim] in float32: the cosines, then the sines
    head_order: list[int]


def get_rope(
    build: BuildContext,
    config: Any,
    head_dim: int,
    *,
    layer_type: str = "",
    partial_rotary_factor: float = 1.0,
    interleaved: bool = False,
) -> RotaryEmbedding:
    """By the config's `rope_parameters`, or those of a `layer_type`. Equal calls share a table.

    `interleaved` rotates neighbouring channels, as GPT-J does.
    """
    key = (head_dim, layer_type, partial_rotary_factor, interleaved)
    if key not in build.ropes:
        dim, settings = int(head_dim * partial_rotary_factor), settings_by_key(config)[layer_type]
        if not 0 < dim <= head_dim or dim % 2 or head_dim % 2:
            raise ValueError(f"it rotates {dim} of a head's {head_dim} dimensions")
        if (kind := settings["rope_type"]) not in _TYPES:
            raise UnsupportedError(f"config.json sets the RoPE type {kind!r}")
        # A proportional RoPE spans the whole head, and has that share of nonzero frequencies.
        factor = 1.0 if kind == "proportional" else settings.get("partial_rotary_factor", 1.0)
        if factor != partial_rotary_factor:
            raise UnsupportedError("config.json sets partial_rotary_factor")
        cos_sin = _by_position(build, config, layer_type, dim, head_dim)
        build.ropes[key] = RotaryEmbedding(cos_sin, _head_order(dim, head_dim, interleaved))
    rope: RotaryEmbedding = build.ropes[key]
    return rope


def _head_order(rotary_dim: int, head_dim: int, interleaved: bool) -> list[int]:
    rotated, kept = range(rotary_dim), range(rotary_dim, head_dim)
    half, rest = len(rotated) // 2, len(kept) // 2
    low, high = (rotated[::2], rotated[1::2]) if interleaved else (rotated[:half], rotated[half:])
    return [*low, *kept[:rest], *high, *kept[rest:]]


def _by_position(
    build: BuildContext, config: Any, key: str, dim: int, head_dim: int
) -> PositionFunction:
    settings, device = settings_by_key(config)[key], build.device
    kind, unrotated = settings["rope_type"], (0, (head_dim - dim) // 2)
    exponents = torch.arange(0, dim, 2, dtype=torch.float32, device=device) / dim

    def for_length(tokens: int | None) -> tuple[Tensor, float]:
        if kind == "default":
            return 1.0 / settings["rope_theta"] ** exponents, 1.0
        found, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=tokens, layer_type=key or None)
        return found.to(device), scale

    usual, magnitude = for_length(None)
    magnitudes = functional.pad(torch.full_like(usual, magnitude), unrotated, value=1).repeat(2)

    def cos_sin(positions: Tensor, frequencies: Tensor) -> Tensor:
        """In few kernels, since every step runs them."""
        angles = positions[:, None] * frequencies
        if dim < head_dim:
            angles = functional.pad(angles, unrotated)
        out = angles.new_empty(len(angles), head_dim)
        torch.cos(angles, out=out[:, : head_dim // 2])
        torch.sin(angles, out=out[:, head_dim // 2 :])
        return out if magnitude == 1 else out.mul_(magnitudes)

    def dynamic(tokens: InputTokens) -> Tensor:
        """A prompt's tokens go by its length, and each later one by its own position."""
        trained, factor = config.max_position_embeddings, settings["factor"]
        lengths = torch.maximum(tokens.prompt_lengths, tokens.positions + 1).clamp(min=trained)
        stretch = (factor * lengths.double() / trained - (factor - 1)) ** (dim / (dim - 2))
        bases = (settings["rope_theta"] * stretch).float()
        return cos_sin(tokens.positions, 1.0 / bases[:, None] ** exponents)

    if kind == "dynamic":
        return dynamic
    if kind == "longrope":  # the router sends a row anew when it outgrows the short factors
        original = settings["original_max_position_embeddings"]
        long, _ = for_length(original + 1)
        return lambda tokens: cos_sin(
            tokens.positions, torch.where(tokens.sent_lengths[:, None] > original, long, usual)
        )
    if build.max_positions * dim > _MAX_TABLE_VALUES:
        return lambda tokens: cos_sin(tokens.positions, usual)
    angles = torch.arange(build.max_positions, device=device)[:, None].float() * usual
    parts = [angles.cos() * magnitude, angles.sin() * magnitude]
    if dim == head_dim:
        table = torch.cat(parts, 1)
        return lambda tokens: table[tokens.positions]
    # The channels that are not rotated all read one column of ones, and one of zeros.
    table = torch.cat(
        [functional.pad(parts[0], (0, 1), value=1), functional.pad(parts[1], (0, 1))], 1
    )
    cosines = torch.arange(head_dim // 2, device=device).clamp(max=dim // 2)
    columns = torch.cat([cosines, cosines + dim // 2 + 1])
    return lambda tokens: table[tokens.positions[:, None], columns]
