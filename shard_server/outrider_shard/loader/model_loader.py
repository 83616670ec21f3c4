"""From a model folder to a model on its device, in the first tier that can serve it."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from outrider_kernels.cpu import choose_instructions
from outrider_kernels.fast_paths import GPU_FAST_PATHS, FastPath, FastPaths, choose_fast_paths
from outrider_kernels.ops import ops_for
from outrider_runtime.config import DEFAULT_GRAPH_ROWS, OutriderConfig, Tier
from outrider_runtime.errors import StartupError
from outrider_runtime.phases import phase
from outrider_shard.device.memory import MORE_SHARDS, check_host_cache_fits
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.attention_backends import AttentionBackends
from outrider_shard.layers.moe import FusedMoE
from outrider_shard.loader.native import load_native
from outrider_shard.loader.support import TIER_KINDS, Feature, Kind, warn_of_ignored
from outrider_shard.loader.vocabulary import check_same_vocabulary
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.model import LoadedModel, ModelTraits, Network
from outrider_shard.models.raw_config import read_raw_config
from outrider_shard.models.source import ModelSource
from outrider_shard.models.vision.loading import load_vision
from outrider_shard.weights.files import fingerprint

_NOT_FOR_DRAFTS = (
    *("weights_cache_override", "rope_scaling", "rope_factor", "deterministic", "quantize"),
    *("lora_adapters", "runtime_adapters"),
)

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
        model = _in_first_tier(source)
        log.info("tier: %s (%s)", model.tier, model.tier_reason)
        warn_of_ignored(TIER_KINDS[Tier(model.tier)], config)
        if "vision_config" in source.raw_config:
            model = _with_vision(model, source)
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
        return _with_drafts(model, source) if config.speculative.draft_tokens else model
    except torch.OutOfMemoryError:
        raise StartupError(
            f"the weights do not fit on {device}; {MORE_SHARDS}, or choose a smaller model"
        ) from None


def _kinds(tier: str, traits: ModelTraits) -> list[Kind]:
    """The model's columns in the table of `support.py`. Its layers declare their caches."""
    has_state = not (traits.can_reject_drafts or traits.has_own_cache)
    return [TIER_KINDS[Tier(tier)], *[Kind.HYBRID] * has_state]


def _in_first_tier(source: ModelSource) -> LoadedModel:
    forced, reason = source.config.model.model_tier, "asked for"
    if forced in (None, Tier.NATIVE):
        try:
            dtype = source.dtype(uses_our_gemms=True)
            reason = "a native family"
            if source.raw_config.get("auto_map"):
                reason += ", so the model's own code is not used"
            return _assemble(load_native(source, dtype), source, dtype, Tier.NATIVE, reason)
        except UnsupportedError as error:
            if forced:
                raise StartupError(f"--model-tier {forced}: {error.message}") from error
            reason = error.message
    from outrider_shard.loader.fallback import load_fallback  # it takes seconds

    dtype = source.dtype(uses_our_gemms=False)
    network, tier, reason = load_fallback(source, dtype, reason)
    return _assemble(network, source, dtype, tier, reason)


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
    try:
        if not Feature.IMAGES.works_for(*_kinds(model.tier, model.traits)):
            raise UnsupportedError(f"the tier {model.tier} has no vision tower")
        assert isinstance(model.decoder, CausalLM)
        with phase("loading the vision tower"):
            vision = load_vision(source, model.dtype, model.decoder.layer_weight_count)
            return replace(model, vision=vision)
    except UnsupportedError as error:
        log.warning("the model is served without images: %s", error.message)
        return replace(model, no_vision_reason=error.message)


def _with_drafts(model: LoadedModel, source: ModelSource) -> LoadedModel:
    if not Feature.DRAFTS.works_for(*_kinds(model.tier, model.traits)):
        log.warning("there is no speculation: this model's cache cannot roll back a rejected draft")
        return model
    speculative = source.config.speculative
    origin = "the draft model" if speculative.draft_model else "n-grams"
    log.info("speculation: up to %d tokens a pass, from %s", speculative.draft_tokens, origin)
    # The first stage hands drafts on.
    draft_folder = None if source.ranks.pp_rank else speculative.draft_model
    try:
        draft = _load_draft(Path(draft_folder), model, source) if draft_folder else None
    except StartupError as error:
        raise StartupError(f"--draft-model: {error.message}") from error
    return replace(model, draft_tokens=speculative.draft_tokens, draft=draft)


def _load_draft(folder: Path, target: LoadedModel, target_source: ModelSource) -> LoadedModel:
    """Its guesses change no output, so it need not be exact. Past its context it guesses worse."""
    raw_config = read_raw_config(folder)
    check_same_vocabulary(folder, target_source.folder)
    usual = OutriderConfig().by_flag()
    config = target_source.config.replacing(**{name: usual[name] for name in _NOT_FOR_DRAFTS})
    ops = ops_for(target_source.device, target_source.fast_paths, invariant=False)
    source = replace(target_source, folder=folder, raw_config=raw_config, config=config, ops=ops)
    source = replace(source, ranks=replace(target_source.ranks, pp_size=1))
    dtype = source.draft_dtype(target.dtype)
    network = load_native(source, dtype, target.traits.max_positions)
    network.traits = network.traits._replace(is_draft=True)
    if not Feature.DRAFTS.works_for(*_kinds(Tier.NATIVE, network.traits)):
        raise StartupError("its recurrent state cannot roll back a rejected draft")
    return _assemble(network, source, dtype, Tier.NATIVE, "")


def _assemble(
    network: Network, source: ModelSource, dtype: torch.dtype, tier: Tier, reason: str
) -> LoadedModel:
    config, device = source.config, source.device
    if device.type == "cuda":
        log.info("preparing attention; a first start compiles kernels, which can take minutes")
    with phase("preparing attention"):
        parts = (network.caches, network.traits.cache_group_ids, config, device, source.fast_paths)
        backends = AttentionBackends(*parts, can_be_captured=network.traits.can_be_captured)
    if device.type == "cuda":
        on = backends.fast_paths
        log.info("fast paths: %s; off: %s", _listed(on), _listed(GPU_FAST_PATHS - on))
    rope = (config.model.rope_scaling, config.model.rope_factor)
    origin = (fingerprint(source.weights_folder, source.raw_config, rope), source.quantization)
    return LoadedModel(network, backends, source.ranks, device, dtype, tier, reason, *origin)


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


def _listed(paths: Iterable[FastPath]) -> str:
    return ", ".join(sorted(paths)) or "none"
