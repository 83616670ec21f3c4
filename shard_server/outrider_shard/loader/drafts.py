"""Chooses a model's drafter, and loads it."""

import logging
from dataclasses import replace
from pathlib import Path

from outrider_kernels.ops import ops_for
from outrider_runtime.config import OutriderConfig, Tier
from outrider_runtime.errors import StartupError
from outrider_shard.loader.assembly import assemble, kinds_of
from outrider_shard.loader.native import load_native
from outrider_shard.loader.support import Feature
from outrider_shard.loader.vocabulary import check_same_vocabulary
from outrider_shard.models.model import LoadedModel
from outrider_shard.models.raw_config import read_raw_config
from outrider_shard.models.source import ModelSource

_NOT_FOR_DRAFTS = (
    *("weights_cache_override", "rope_scaling", "rope_factor", "deterministic", "quantize"),
    *("lora_adapters", "runtime_adapters"),
)

log = logging.getLogger(__name__)


def with_drafts(model: LoadedModel, source: ModelSource) -> LoadedModel:
    if not Feature.DRAFTS.works_for(*kinds_of(model.tier, model.traits)):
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
    if not Feature.DRAFTS.works_for(*kinds_of(Tier.NATIVE, network.traits)):
        raise StartupError("its recurrent state cannot roll back a rejected draft")
    return assemble(network, source, dtype, Tier.NATIVE, "")
