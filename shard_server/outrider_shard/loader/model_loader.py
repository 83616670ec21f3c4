"""From a model folder to a model on its device, in the first tier that can serve it."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from outrider_kernels.cpu import choose_instructions
from outrider_kernels.fast_paths import FastPath, FastPaths, choose_fast_paths
from outrider_kernels.ops import ops_for
from outrider_runtime.config import DEFAULT_GRAPH_ROWS, OutriderConfig, Tier
from outrider_runtime.errors import StartupError
from outrider_runtime.phases import phase
from outrider_shard.device.memory import MORE_SHARDS, check_host_cache_fits
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.moe import FusedMoE
from outrider_shard.loader.assembly import assemble
from outrider_shard.loader.drafts import with_drafts
from outrider_shard.loader.native import load_native
from outrider_shard.loader.pooling import load_pooling_model
from outrider_shard.loader.support import TIER_KINDS, Feature, warn_of_ignored
from outrider_shard.models.audio.loading import load_audio
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.model import LoadedModel
from outrider_shard.models.pooling.detection import detect_pooling
from outrider_shard.models.raw_config import read_raw_config
from outrider_shard.models.source import ModelSource
from outrider_shard.models.vision.loading import load_vision

log = logging.getLogger(__name__)


def load_model(
    folder: Path, config: OutriderConfig, ranks: ParallelState, device: torch.device
) -> LoadedModel:
    ranks = replace(ranks, all_reduce_in_rank_order=config.kernel.deterministic)
    ranks = replace(ranks, expert_parallel=config.parallel.enable_expert_parallel)
    fast_paths = _fast_paths(config, ranks, device)
    check_host_cache_fits(config.cache.host_cache_gib, ranks.local_world_size)
    ops = ops_for(device, fast_paths, invariant=config.kernel.deterministic)
    source = ModelSource(folder, read_raw_config(folder), config, ranks, device, fast_paths, ops)
    try:
        pooling = detect_pooling(folder, source.raw_config, config.model)
        model = load_pooling_model(source, pooling) if pooling else _in_first_tier(source)
        log.info("tier: %s (%s)", model.tier, model.tier_reason)
        warn_of_ignored(TIER_KINDS[Tier(model.tier)], config)
        if "vision_config" in source.raw_config and not pooling:
            model = _with_vision(model, source)
        if source.raw_config.get("audio_config") and not pooling:
            model = _with_audio(model, source)
        if model.quantization:
            log.info("quantization: %s", model.quantization)
        if ranks.expert_parallel and isinstance(model.decoder, CausalLM):
            log.info("expert parallelism: %s", _experts_of_shard(model.decoder, ranks))
        if config.kernel.deterministic:
            log.info("deterministic: no result depends on what else runs")
        is_rounded = source.stored_dtype == "float32" and model.dtype != torch.float32
        if is_rounded and not config.model.dtype:
            log.info(
                "the checkpoint is rounded to %s for speed; --dtype float32 keeps it exact",
                model.dtype,
            )
        return model if pooling else with_drafts(model, source)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"the weights do not fit on {device}; {MORE_SHARDS}, or choose a smaller model"
        ) from None


def _in_first_tier(source: ModelSource) -> LoadedModel:
    forced, reason = source.config.model.model_tier, "asked for"
    if forced in (None, Tier.NATIVE):
        try:
            dtype = source.dtype(uses_our_gemms=True)
            reason = "a native family"
            if source.raw_config.get("auto_map"):
                reason += ", so the model's own code is not used"
            return assemble(load_native(source, dtype), source, dtype, Tier.NATIVE, reason)
        except UnsupportedError as error:
            if forced:
                raise StartupError(f"--model-tier {forced}: {error.message}") from error
            reason = error.message
    from outrider_shard.loader.fallback import load_fallback  # it takes seconds

    dtype = source.dtype(uses_our_gemms=False)
    network, tier, reason = load_fallback(source, dtype, reason)
    return assemble(network, source, dtype, tier, reason)


def _experts_of_shard(model: CausalLM, ranks: ParallelState) -> str:
    if ranks.tp_size == 1:
        return "not used, since there is one shard"
    layer = next((one for one in model.modules() if isinstance(one, FusedMoE)), None)
    if layer is None:
        return "not used, since these layers have no experts"
    if len(layer.held) == (count := layer.gate.shape[0]):
        return f"not used, since there are only {count} experts"
    return f"this shard has experts {layer.held[0]} to {layer.held[-1]} of {count}"


def _with_vision(model: LoadedModel, source: ModelSource) -> LoadedModel:
    if not source.config.multimodal.max_images:
        return replace(model, no_vision_reason="--max-images is 0")
    try:
        if not Feature.IMAGES.works_for(TIER_KINDS[Tier(model.tier)]):
            raise UnsupportedError(f"the tier {model.tier} has no vision tower")
        assert isinstance(model.decoder, CausalLM)
        with phase("loading the vision tower"):
            model.decoder.check_vision(source.raw_config["vision_config"] or {})
            vision = load_vision(source, model.dtype, model.decoder.layer_weight_count)
            return replace(model, vision=vision)
    except UnsupportedError as error:
        log.warning("the model is served without images: %s", error.message)
        return replace(model, no_vision_reason=error.message)


def _with_audio(model: LoadedModel, source: ModelSource) -> LoadedModel:
    try:
        if not isinstance(model.decoder, CausalLM):
            raise UnsupportedError(f"the tier {model.tier} has no audio tower")
        with phase("loading the audio tower"):
            token_macs = model.decoder.layer_weight_count
            return replace(model, vision=load_audio(source, model.dtype, token_macs, model.vision))
    except UnsupportedError as error:
        log.warning("the model is served without audio: %s", error.message)
        reasons = filter(None, [model.no_vision_reason, error.message])
        return replace(model, no_vision_reason="; ".join(reasons))


def _fast_paths(config: OutriderConfig, ranks: ParallelState, device: torch.device) -> FastPaths:
    if device.type != "cuda":
        return _cpu_fast_paths(config)
    capability = torch.cuda.get_device_capability(device)
    disabled = set(map(FastPath, config.kernel.disable_fast_paths))
    if not (ranks.supports_graphs and any(config.kernel.cuda_graphs or DEFAULT_GRAPH_ROWS)):
        disabled.add(FastPath.PROMPT_GRAPHS)
    return choose_fast_paths(capability, ranks.tp_size, disabled)


def _cpu_fast_paths(config: OutriderConfig) -> FastPaths:
    best, reason = choose_instructions(set(map(FastPath, config.kernel.disable_fast_paths)))
    threads = torch.get_num_threads()
    if best is None and config.kernel.deterministic:
        raise StartupError(f"--deterministic needs the CPU kernels, but {reason}")
    if best is None:
        log.warning(
            "CPU kernels: none (%s), so the slower PyTorch path serves; threads: %d",
            reason,
            threads,
        )
        return frozenset()
    log.info("CPU kernels: %s (%s); threads: %d", best, reason, threads)
    return frozenset({best})
