"""What tells one vision tower from another."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "swiglu"]


@dataclass(frozen=True)
class TowerNames:
    """Within the tower, by default as in CLIP's and SigLIP's."""

    prefixes: tuple[str, ...]  # of the tower, as transformers' versions have had it
    patches: str = "embeddings.patch_embedding"
    positions: str = "embeddings.position_embedding"
    class_token: str | None = None
    first_norm: str | None = None
    last_norm: str | None = None
    layers: str = "encoder.layers"
    # The rest are within a layer. One name in `qkv` means that the parts are stored fused.
    attention_norm: str = "layer_norm1"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_output: str = "self_attn.out_proj"
    mlp_norm: str = "layer_norm2"
    mlp_input: tuple[str, ...] = ("mlp.fc1",)
    mlp_output: str = "mlp.fc2"


class ProjectorSpec(NamedTuple):
    """From a token's patches to the decoder's width. Its names are whole ones."""

    products: tuple[str, ...]
    middle_width: int | None = None  # between two products
    activation: Activation = "gelu"
    has_bias: bool = True
    pooling_norm: str | None = None  # the patches are then averaged, not joined, and normed by it
    line_end: str | None = None  # a learned feature


@dataclass(frozen=True)
class TowerSpec:
    width: int
    heads: int
    mlp_width: int
    activation: Activation
    norm_eps: float
    outputs_after: tuple[int, ...]  # so many layers; the projector takes them side by side
    patch_pixels: int
    tile_pixels: int | None  # None: a tile has any size, and RoPE in place of learned positions
    names: TowerNames
    projector: ProjectorSpec
    token_patches: int = 1  # the side of the square of patches that makes one token
    norm: Literal["layer", "rms"] = "layer"
    patch_bias: bool = True
    patch_frames: int | None = None  # a model for videos too takes an image so many times over
    keeps_class_token: bool = False
    rope_theta: float = 10_000.0
    window_tokens: int | None = None  # the side of the squares that attention stays within
    layers_without_window: frozenset[int] = frozenset()
    attends_both_ways: bool = False  # in the decoder
    frame_token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is int and value < 1:
                raise ValueError(f"its vision_config gives {value} for {name}")
        if self.width % (self.heads * (1 if self.tile_pixels else 4)):
            raise ValueError(f"its vision tower cannot have {self.heads} heads")
        if self.tile_pixels and (self.tile_pixels // self.patch_pixels) % self.token_patches:
            raise ValueError("its tiles do not divide into tokens")

    @property
    def layer_count(self) -> int:
        return max(self.outputs_after)

    @property
    def tile_tokens(self) -> int:
        return ((self.tile_pixels or 0) // self.token_pixels) ** 2 + self.keeps_class_token

    @property
    def token_pixels(self) -> int:
        return self.patch_pixels * self.token_patches
