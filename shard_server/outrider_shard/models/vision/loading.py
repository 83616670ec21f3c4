"""Loads a native model's vision tower, where it has one that we can serve."""

from typing import NamedTuple

import torch

from outrider_kernels.ops import ops_for
from outrider_proto import generate_pb2 as pb
from outrider_runtime.folders import image_processor_file
from outrider_shard.device.errors import DEVICE_ERRORS
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.configs import config_errors, read_config
from outrider_shard.models.source import ModelSource
from outrider_shard.models.vision.base import MediaEncoder
from outrider_shard.models.vision.image_encoder import ImageEncoder
from outrider_shard.models.vision.registry import TOWERS, family_of
from outrider_shard.quantization.formats import unused_tensors
from outrider_shard.quantization.methods import quant_method_for
from outrider_shard.weights.readers import RandomWeights


class Vision(NamedTuple):
    """A model's media encoder, which only the first pipeline stage has, and its description."""

    tower: MediaEncoder | None
    info: pb.VisionInfo


def load_vision(source: ModelSource, dtype: torch.dtype, token_macs: int) -> Vision:
    """`token_macs` is the decoder's `layer_weight_count`. `UnsupportedError` if we cannot."""
    if image_processor_file(source.folder) is None:
        raise UnsupportedError("its folder has no preprocessor_config.json")
    if (tower_class := TOWERS.get(family := family_of(source.raw_config))) is None:
        from outrider_shard.models.vision.transformers.encoder import TransformersEncoder  # slow
        from outrider_shard.models.vision.transformers.onevision import OnevisionEncoder

        kind = OnevisionEncoder if family == "llava_onevision" else TransformersEncoder
        other = kind(source, dtype, token_macs)  # every stage needs its verdict
        return Vision(None if source.ranks.pp_rank else other, other.info)
    prefixes = tower_class.prefixes
    if checkpoint := source.checkpoint(dtype):
        prefixes = tuple(p for p in prefixes if f"{p}.{tower_class.first_weight}" in checkpoint)
    if not prefixes:
        raise UnsupportedError("its checkpoint lacks the vision tower's weights")
    # A GPU's fast paths are for few rows, and would compile a kernel for a small image.
    ops = ops_for(source.device) if source.device.type == "cuda" else source.ops
    quant_method = quant_method_for(source.scheme if checkpoint else None, None)
    build = BuildContext(ops, dtype, source.device, quant_method=quant_method)
    with config_errors(unless=DEVICE_ERRORS):
        config = read_config(source.folder)
        tower = tower_class(config, build, prefixes[0])
    if not 0 <= config.image_token_id < config.text_config.vocab_size:
        raise UnsupportedError("its image token is outside its vocabulary")
    tower.info.family, tower.info.image_token_id = family, config.image_token_id
    if source.ranks.pp_rank:
        return Vision(None, tower.info)
    tower.load_weights(checkpoint or RandomWeights(source.device, dtype))
    if checkpoint:
        unused_tensors(checkpoint, source.scheme)  # for its refusals
    feature_size = tower.features_per_token * config.text_config.hidden_size
    encoder = ImageEncoder(tower, build, feature_size, token_macs)
    return Vision(encoder, tower.info)
