"""Multimodal RoPE (M-RoPE): each frequency follows a token's time, height or width."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.forward_context import PositionFunction
from outrider_shard.layers.model_input import InputTokens
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.rotary import RotaryEmbedding, get_rope

_FOLLOW_THE_LENGTH = ("dynamic", "longrope")


class MultimodalAngles:
    """A position function. In text the three axes agree, so decoding takes only one."""

    def __init__(self, plain: PositionFunction, axes: Sequence[int], device: torch.device) -> None:
        """`axes` has one for each of a head's pairs of channels."""
        self._plain, self._axes = plain, torch.tensor([*axes, *axes], device=device)

    def __call__(self, tokens: InputTokens) -> Tensor:
        return self.at(tokens, None if tokens.images is None else tokens.images.rope_offsets)

    def at(self, tokens: InputTokens, offsets: Tensor | None) -> Tensor:
        """With these `offsets`, [3, tokens], on top of the rows' shifts."""
        if tokens.row_rope is None:
            return self._plain(tokens)
        positions = tokens.positions + tokens.row_rope.shifts[tokens.rows]
        if offsets is None:
            return self._plain(replace(tokens, positions=positions))
        every = self._plain(replace(tokens, positions=(positions + offsets).flatten()))
        by_axis: Tensor = every.unflatten(0, (3, -1))
        return by_axis.gather(0, self._axes.expand(1, len(positions), -1))[0]


def sectioned_mrope(
    build: BuildContext, config: Any, head_dim: int, default_sections: Sequence[int]
) -> RotaryEmbedding:
    """Qwen2-VL's: a run of frequencies for each axis."""
    sections = config.rope_parameters.get("mrope_section", default_sections)
    if 2 * sum(sections) != head_dim:
        raise ValueError("its mrope_section does not add up to half of a head")
    check_scaling(config)
    axes = [index % 3 for index, size in enumerate(sections) for _ in range(size)]
    return _with_axes(build, get_rope(build, config, head_dim), axes)


def interleaved_mrope(
    build: BuildContext,
    config: Any,
    head_dim: int,
    default_sections: Sequence[int],
    partial_rotary_factor: float = 1.0,
) -> RotaryEmbedding:
    """Qwen3-VL's: the axes take turns, and time has whatever is left.

    It is plain RoPE without sections, or with a scaling that `check_scaling` refuses.
    """
    rope = get_rope(build, config, head_dim, partial_rotary_factor=partial_rotary_factor)
    sections = config.rope_parameters.get("mrope_section", default_sections)
    if not sections or config.rope_parameters["rope_type"] in _FOLLOW_THE_LENGTH:
        return rope
    if len(sections) != 3:
        raise ValueError("its mrope_section does not have three numbers")
    axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(head_dim // 2)]
    return _with_axes(build, rope, axes)


def check_scaling(config: Any) -> None:
    if (kind := config.rope_parameters["rope_type"]) in _FOLLOW_THE_LENGTH:
        raise UnsupportedError(f"multimodal RoPE cannot be scaled by {kind!r}")


def _with_axes(build: BuildContext, rope: RotaryEmbedding, axes: list[int]) -> RotaryEmbedding:
    """Equal calls share one function, which a pass then calls once."""
    if (key := (rope.cos_sin, *axes)) not in build.ropes:
        build.ropes[key] = rope._replace(cos_sin=MultimodalAngles(rope.cos_sin, axes, build.device))
    shared: RotaryEmbedding = build.ropes[key]
    return shared
