"""The process that chooses a model's tier without its weights, for `preflight.py`."""

import sys
from pathlib import Path

import torch

from outrider_kernels.ops import ops_for
from outrider_runtime.config import OutriderConfig, Tier, from_json
from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.errors import UnsupportedError
from outrider_shard.loader.native import build_native
from outrider_shard.loader.pooling import check_pooling_model
from outrider_shard.loader.support import wanted_features
from outrider_shard.models.pooling.detection import detect_pooling
from outrider_shard.models.raw_config import read_raw_config
from outrider_shard.models.source import ModelSource
from outrider_shard.quantization.methods import QuantMethod


def check_model(folder: Path, config: OutriderConfig) -> None:
    """Raises what `load_model` would before it reads a weight."""
    cpu, sizes = torch.device("cpu"), config.parallel
    ranks = ParallelState(tp_size=sizes.tensor_parallel_size, pp_size=sizes.pipeline_parallel_size)
    source = ModelSource(
        folder, read_raw_config(folder), config, ranks, cpu, frozenset(), ops_for(cpu)
    )
    if pooling := detect_pooling(folder, source.raw_config, config.model):
        check_pooling_model(source, pooling)
        return
    reason = "asked for"
    if config.model.model_tier in (None, Tier.NATIVE):
        try:
            build_native(source, torch.float32, QuantMethod())
            return
        except UnsupportedError as error:
            if config.model.model_tier:
                raise StartupError(f"--model-tier {Tier.NATIVE}: {error.message}") from error
            reason = error.message
    from outrider_shard.loader.fallback import check_fallback  # it takes seconds

    # Settings in a file of their own may be left over beside plain weights, which alone can tell.
    holders = (source.raw_config, source.raw_config.get("text_config") or {})
    is_stated = any(h.get("quantization_config") or h.get("compression_config") for h in holders)
    has_index = any(folder.glob("*.index.json"))
    is_quantized = bool(config.model.quantize or (source.scheme and (is_stated or has_index)))
    wanted = wanted_features(config, tp_size=ranks.tp_size, is_quantized=is_quantized)
    check_fallback(source, reason, wanted)


if __name__ == "__main__":
    try:
        check_model(Path(sys.argv[1]), from_json(sys.stdin.buffer.read(), OutriderConfig))
    except StartupError as refusal:
        sys.exit(f"Error: {refusal.message}")
