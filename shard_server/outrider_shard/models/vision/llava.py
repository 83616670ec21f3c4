"""The vision towers of LLaVA and LLaVA-NeXT: CLIP or SigLIP, and an MLP."""

from typing import Any

from torch import Tensor

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.module import BuildContext, Parameter
from outrider_shard.models.config_checks import require
from outrider_shard.models.vision.base import Layerwise, VisionTower
from outrider_shard.models.vision.layers import VisionMLP, activation_of
from outrider_shard.models.vision.siglip import CLIPEncoder, SiglipEncoder
from outrider_shard.weights.readers import Weights


class LlavaTower(VisionTower):
    """A token is a patch, as the layers in `vision_feature_layer` leave it."""

    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        vision = config.vision_config
        require(vision, "model_type", "clip_vision_model", "siglip_vision_model")
        is_clip = vision.model_type == "clip_vision_model"
        # "default" drops the first feature, which only in CLIP is no patch's.
        require(config, "vision_feature_select_strategy", "full", *["default"] * is_clip)
        self._first_feature = int(config.vision_feature_select_strategy == "default")
        self.encoder = (CLIPEncoder if is_clip else SiglipEncoder)(
            vision, build.at(prefix), feature_layers=feature_layers(config)
        )
        self.patch_size, self.info = vision.patch_size, self.encoder.info
        self.info.tile_tokens += is_clip - self._first_feature
        self.projector = make_projector(config, build)

    def __call__(self, pixels: Tensor) -> Layerwise:
        x = yield from self.encoder(pixels)
        return self.projector(x[:, self._first_feature :].flatten(0, 1).contiguous())


class LlavaNextTower(LlavaTower):
    """The router lays its tiles out as a grid, with `image_newline` after each row."""

    image_newline: Parameter

    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        super().__init__(config, build, prefix)
        if self.encoder.has_class_token and not self._first_feature:
            raise UnsupportedError("config.json keeps a class token, which has no place in a grid")
        self.image_newline = Parameter("model.image_newline", config.text_config.hidden_size)

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self.image_newline.fill(self.image_newline.read(weights))


def feature_layers(config: Any) -> list[int]:
    """The hidden states that go to the projector side by side, each after so many layers."""
    states, layers = range(config.vision_config.num_hidden_layers + 1), config.vision_feature_layer
    return [states[index] for index in ([layers] if isinstance(layers, int) else layers)]


def make_projector(config: Any, build: BuildContext) -> VisionMLP:
    size = config.text_config.hidden_size
    return VisionMLP(
        build.at("model.multi_modal_projector"),
        (config.vision_config.hidden_size * len(feature_layers(config)), size, size),
        activation_of(config, "projector_hidden_act"),
        ["linear_1"],
        "linear_2",
        bias=config.multimodal_projector_bias,
    )
