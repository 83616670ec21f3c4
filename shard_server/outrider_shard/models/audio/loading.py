"""Loads a native model's audio tower, beside any vision tower."""

import torch

from outrider_kernels.ops import ops_for
from outrider_proto import generate_pb2 as pb
from outrider_shard.device.errors import DEVICE_ERRORS
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.audio import gemma4, qwen2_audio, ultravox, voxtral
from outrider_shard.models.audio.audio_encoder import AudioEncoder
from outrider_shard.models.audio.base import AudioTower
from outrider_shard.models.configs import config_errors, read_config
from outrider_shard.models.source import ModelSource
from outrider_shard.models.vision.base import ByModality
from outrider_shard.models.vision.loading import Vision
from outrider_shard.quantization.methods import quant_method_for
from outrider_shard.weights.readers import RandomWeights

_GPU_LAUNCH_MACS = 5e10  # that a GPU could have done while the host launches a layer

# By the `model_type` of the multimodal model.
AUDIO_TOWERS: dict[str, type[AudioTower]] = {
    "gemma4": gemma4.Gemma4AudioTower,
    "qwen2_audio": qwen2_audio.Qwen2AudioTower,
    "ultravox": ultravox.UltravoxTower,
    "voxtral": voxtral.VoxtralTower,
}


def load_audio(
    source: ModelSource, dtype: torch.dtype, token_macs: int, vision: Vision | None
) -> Vision:
    """As `load_vision`. The result takes audio, and whatever `vision` takes."""
    if (tower_class := AUDIO_TOWERS.get(family := source.raw_config["model_type"])) is None:
        raise UnsupportedError(f"the audio tower of {family} is not supported")
    checkpoint = source.checkpoint(dtype)
    if checkpoint and tower_class.first_weight not in checkpoint:
        raise UnsupportedError("its checkpoint lacks the audio tower's weights")
    # A GPU's fast paths are for few rows, and would compile a kernel for a short clip.
    ops = ops_for(source.device) if source.device.type == "cuda" else source.ops
    quant_method = quant_method_for(source.scheme if checkpoint else None, None)
    build = BuildContext(ops, dtype, source.device, quant_method=quant_method)
    with config_errors(unless=DEVICE_ERRORS):
        config = read_config(source.folder)
        tower = tower_class(config, build)
    if config.audio_token_id not in range(config.text_config.vocab_size):
        raise UnsupportedError("its audio token is outside its vocabulary")
    if checkpoint:  # on every stage, so that all agree on what the model takes
        tower.check(checkpoint)
    info = pb.VisionInfo(family=family, audio_token_id=config.audio_token_id, audio=tower.info)
    if vision:
        info.MergeFrom(vision.info)
    if source.ranks.pp_rank:
        return Vision(None, info)
    tower.load_weights(checkpoint or RandomWeights(source.device, dtype))
    least_macs = _GPU_LAUNCH_MACS if source.device.type == "cuda" else 1
    encoder = AudioEncoder(tower, config.text_config.hidden_size, token_macs, least_macs)
    if not (vision and vision.tower):
        return Vision(encoder, info)
    return Vision(
        ByModality({"image": vision.tower, "video": vision.tower, "audio": encoder}), info
    )
