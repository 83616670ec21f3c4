"""Chooses a model's drafter, and loads it."""

import logging
from dataclasses import replace
from pathlib import Path

from outrider_kernels.ops import ops_for
from outrider_runtime.config import MAX_DRAFT_TOKENS, OutriderConfig, Tier
from outrider_runtime.errors import StartupError
from outrider_shard.loader.assembly import assemble, attach_head
from outrider_shard.loader.heads import load_draft_head, load_mtp_head, mtp_head_if_possible
from outrider_shard.loader.native import load_native
from outrider_shard.loader.support import TIER_KINDS, Feature
from outrider_shard.loader.vocabulary import check_same_vocabulary
from outrider_shard.models.drafters.kinds import HeadKind, head_kind
from outrider_shard.models.drafters.registry import mtp_layer_count
from outrider_shard.models.model import LoadedModel
from outrider_shard.models.raw_config import read_raw_config
from outrider_shard.models.source import ModelSource

# Without --speculate. A head that drafts a fixed number of tokens at once gives all of them.
_DRAFT_TOKENS = 4
_MTP_DRAFT_TOKENS = 3
_ONLY_FOR_THE_TARGET = (
    *("weights_cache_override", "rope_scaling", "rope_factor", "quantize"),
    *("lora_adapters", "runtime_adapters"),
)

log = logging.getLogger(__name__)


def with_drafts(model: LoadedModel, source: ModelSource) -> LoadedModel:
    """With --draft-model, or else the checkpoint's MTP head, or else with --speculate n-grams."""
    speculative = source.config.speculative
    if speculative.speculate == 0:
        return model
    is_wanted = bool(
        speculative.speculate or speculative.draft_model or speculative.speculative_method
    )
    if obstacle := _obstacle(model):
        if speculative.speculative_method == "mtp":
            raise _mtp_refused(obstacle)
        if is_wanted or mtp_layer_count(source.raw_config):
            log.warning("there is no speculation: %s", obstacle)
        return model
    if speculative.draft_model:
        try:
            model = _with_draft_model(model, source, Path(speculative.draft_model))
        except StartupError as error:
            raise StartupError(f"--draft-model: {error.message}") from error
    elif speculative.speculative_method != "ngram":
        model = _with_mtp_head(model, _inexact(source))
    if not (is_wanted or model.draft_head):
        return model
    count, fixed = _draft_tokens(model, speculative.speculate), speculative.fixed_acceptance_length
    model = replace(model, draft_tokens=count, fixed_acceptance_length=fixed)
    origin = "the draft model" if speculative.draft_model else "n-grams"
    origin = f"the {model.drafter_name} head" if model.draft_head else origin
    log.info("speculation: up to %d tokens a pass, from %s", model.draft_tokens, origin)
    return model


def _obstacle(model: LoadedModel) -> str | None:
    if not Feature.DRAFTS.works_for(TIER_KINDS[Tier(model.tier)]):
        return "this model's cache cannot roll back a rejected draft"
    if model.traits.is_encoder_decoder:
        return "an encoder-decoder cannot verify drafts"
    if model.traits.has_states and model.tier != Tier.NATIVE:
        return "transformers' recurrent layers cannot roll back a rejected draft"
    if model.traits.has_states and model.ranks.pp_size > 1:
        return "the earlier stages of a hybrid model do not learn which drafts were accepted"
    return None


def _draft_tokens(model: LoadedModel, speculate: int | None) -> int:
    if model.draft_head is None:
        return speculate or _DRAFT_TOKENS
    head = model.draft_head.head
    usual = _MTP_DRAFT_TOKENS if head.kind == HeadKind.MTP else head.max_drafts or _DRAFT_TOKENS
    return min(speculate or usual, head.max_drafts or MAX_DRAFT_TOKENS, MAX_DRAFT_TOKENS)


def _with_mtp_head(model: LoadedModel, source: ModelSource) -> LoadedModel:
    if source.config.speculative.speculative_method is None:
        head = mtp_head_if_possible(model, source)
        return attach_head(model, head, source) if head else model
    try:
        return attach_head(model, load_mtp_head(model, source), source)
    except StartupError as error:
        raise _mtp_refused(error.message) from error


def _mtp_refused(cause: str) -> StartupError:
    return StartupError(f"--speculative-method mtp: the model's MTP head cannot be served: {cause}")


def _with_draft_model(model: LoadedModel, target_source: ModelSource, folder: Path) -> LoadedModel:
    """Past its own context, a drafter guesses worse."""
    usual, raw_config = OutriderConfig().by_flag(), read_raw_config(folder)
    config = target_source.config.replacing(**{name: usual[name] for name in _ONLY_FOR_THE_TARGET})
    source = _inexact(replace(target_source, folder=folder, raw_config=raw_config, config=config))
    kind = head_kind(raw_config)
    check_same_vocabulary(folder, target_source.folder, required=kind is None)
    if kind:
        return attach_head(model, load_draft_head(kind, model, source, target_source), source)
    if source.ranks.pp_rank:  # the first stage hands drafts on
        return model
    source = replace(source, ranks=replace(source.ranks, pp_size=1))
    dtype = source.draft_dtype(model.dtype)
    network = load_native(source, dtype, model.traits.max_positions)
    network.traits = network.traits._replace(is_draft=True)
    if network.traits.has_states:
        raise StartupError("its recurrent state cannot roll back a rejected draft")
    return replace(model, draft=assemble(network, source, dtype, Tier.NATIVE, ""))


def _inexact(source: ModelSource) -> ModelSource:
    """A drafter's guesses change no output, so it may take the kernels that are not invariant."""
    ops = ops_for(source.device, source.fast_paths, invariant=False)
    return replace(source, config=source.config.replacing(deterministic=False), ops=ops)
