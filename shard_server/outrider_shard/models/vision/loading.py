"""A native model's vision tower, where it has one that we can serve."""

from typing import NamedTuple

import torch

from outrider_kernels.ops import ops_for
from outrider_proto import generate_pb2 as pb
from outrider_runtime.folders import image_processor_file
from outrider_shard.errors import UnsupportedError
from outrider_shard.models.configs import blaming_the_config, read_config
from outrider_shard.models.source import Source
from outrider_shard.models.vision.families import TOWERS
from outrider_shard.models.vision.parts import TowerLoader
from outrider_shard.models.vision.tower import Tower
from outrider_shard.quantization.formats import unused_tensors
from outrider_shard.quantization.methods import quant_method_for
from outrider_shard.weights.readers import RandomWeights


class Vision(NamedTuple):
    tower: Tower | None  # only the first stage has it
    info: pb.VisionInfo


def load_vision(
    source: Source, dtype: torch.dtype, vocab_size: int, hidden_size: int, layer_weight_count: int
) -> Vision:
    """Raises `UnsupportedError` before it has read a weight."""
    if (family := source.raw_config["model_type"]) not in TOWERS:
        raise UnsupportedError(f"the vision tower of {family} is not supported")
    if image_processor_file(source.folder) is None:
        raise UnsupportedError("its folder has no preprocessor_config.json")
    with blaming_the_config():
        config = read_config(source.folder)
        spec = TOWERS[family](config)
    if not 0 <= config.image_token_id < vocab_size:
        raise UnsupportedError("its image token is outside its vocabulary")

    prefixes = spec.names.prefixes
    if checkpoint := source.checkpoint(dtype):
        prefixes = tuple(p for p in prefixes if f"{p}.{spec.names.patches}.weight" in checkpoint)
    if not prefixes:
        raise UnsupportedError("its checkpoint lacks the vision tower's weights")
    weights = checkpoint or RandomWeights(source.device, dtype)
    quant_method = quant_method_for(source.scheme if checkpoint else None, None)
    # A GPU's fast paths are for few rows, and would compile a kernel for a small image.
    ops = ops_for(source.device) if source.device.type == "cuda" else source.ops
    loader = TowerLoader(spec, weights, quant_method, ops)
    tower = (
        None
        if source.ranks.pp_rank
        else Tower(loader, prefixes[0], hidden_size, layer_weight_count)
    )
    if checkpoint:
        unused_tensors(checkpoint, source.scheme)
    info = pb.VisionInfo(
        family=family,
        image_token_id=config.image_token_id,
        frame_token_ids=spec.frame_token_ids,
        tile_pixels=spec.tile_pixels,
        tile_tokens=spec.tile_tokens,
        token_pixels=spec.token_pixels,
        attends_both_ways=spec.attends_both_ways,
    )
    return Vision(tower, info)
