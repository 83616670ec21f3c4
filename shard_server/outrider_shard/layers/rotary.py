"""The angles of rotary position embedding."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.model_input import InputTokens
from outrider_shard.models.rope_settings import settings_by_key
from outrider_shard.models.spec import DecoderSpec

Rotary = Callable[
    [InputTokens], Tensor
]  # [tokens, head_dim] in float32: the cosines, then the sines

_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")
_MOST_TABLE_VALUES = 1 << 24  # a table saves a few small kernels a pass


def head_order(spec: DecoderSpec) -> list[int]:
    """The kernels pair a head's two halves. In this order that pairs those of its rotated part."""
    rotated, kept = range(spec.rotary_dim), range(spec.rotary_dim, spec.head_dim)
    half, rest = len(rotated) // 2, len(kept) // 2
    return [*rotated[:half], *kept[:rest], *rotated[half:], *kept[rest:]]


def load_rotary(config: Any, key: str, spec: DecoderSpec, device: torch.device) -> Rotary:
    rotary = _by_position(config, key, spec, device)
    return rotary if spec.rope_sections is None else _multimodal(rotary, spec.rope_sections, device)


def _multimodal(rotary: Rotary, sections: tuple[int, ...], device: torch.device) -> Rotary:
    """Each section of the frequencies follows time, height or width. In text the three agree."""
    axes = [index % 3 for index, size in enumerate(sections) for _ in range(size)]
    chosen = torch.tensor(2 * axes, device=device)

    def cos_sin(tokens: InputTokens) -> Tensor:
        positions = tokens.positions + tokens.row_shifts[tokens.rows]
        if tokens.images is None:
            return rotary(replace(tokens, positions=positions))
        positions = (positions + tokens.images.rope_offsets).flatten()
        every: Tensor = rotary(replace(tokens, positions=positions)).unflatten(0, (3, -1))
        return every.gather(0, chosen.expand(1, len(tokens.ids), -1))[0]

    return cos_sin


def _by_position(config: Any, key: str, spec: DecoderSpec, device: torch.device) -> Rotary:
    settings = settings_by_key(config)[key]
    if (kind := settings["rope_type"]) not in _TYPES:
        raise UnsupportedError(f"config.json sets the RoPE type {kind!r}")
    if spec.rope_sections and kind in ("dynamic", "longrope"):
        raise UnsupportedError(f"multimodal RoPE cannot be scaled by {kind!r}")
    if settings.get("partial_rotary_factor", 1.0) != spec.rotary_share:
        raise UnsupportedError("config.json sets partial_rotary_factor")
    dim, unrotated = spec.rotary_dim, (0, (spec.head_dim - spec.rotary_dim) // 2)
    exponents = torch.arange(0, dim, 2, dtype=torch.float32, device=device) / dim

    def for_length(tokens: int | None) -> tuple[Tensor, float]:
        if kind == "default":
            return 1.0 / settings["rope_theta"] ** exponents, 1.0
        found, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=tokens, layer_type=key or None)
        return found.to(device), scale

    usual, magnitude = for_length(None)
    magnitudes = functional.pad(torch.full_like(usual, magnitude), unrotated, value=1).repeat(2)

    def cos_sin(positions: Tensor, frequencies: Tensor) -> Tensor:
        angles = functional.pad(positions[:, None].float() * frequencies, unrotated)
        return torch.cat([angles.cos(), angles.sin()], 1) * magnitudes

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
    if spec.max_positions * spec.head_dim > _MOST_TABLE_VALUES:
        return lambda tokens: cos_sin(tokens.positions, usual)
    table = cos_sin(torch.arange(spec.max_positions, device=device), usual)
    return lambda tokens: table[tokens.positions]
