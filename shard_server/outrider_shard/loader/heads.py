"""Loads a draft head: the MTP head in a model's own checkpoint, or one from --draft-model."""

import gc
import logging
import math
from collections.abc import Callable

import torch

from outrider_runtime.errors import StartupError
from outrider_runtime.phases import phase
from outrider_shard.device.errors import DEVICE_ERRORS
from outrider_shard.device.memory import check_weights_fit
from outrider_shard.device.selection import ranks_per_gpu
from outrider_shard.layers.cache_spec import pages_for
from outrider_shard.layers.module import BuildContext
from outrider_shard.loader.native import read_text_config
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.configs import config_errors
from outrider_shard.models.drafters.base import DraftHead
from outrider_shard.models.drafters.head_config import check_family
from outrider_shard.models.drafters.kinds import HeadKind
from outrider_shard.models.drafters.registry import (
    DRAFT_HEADS,
    MTP_FILES,
    mtp_head_class,
    mtp_layer_count,
)
from outrider_shard.models.model import LoadedModel
from outrider_shard.models.source import ModelSource
from outrider_shard.quantization.formats import unused_tensors
from outrider_shard.quantization.methods import quant_method_for
from outrider_shard.quantization.scheme import bits_of
from outrider_shard.weights.readers import Checkpoint, RandomWeights

_GIB = 1 << 30
_STEP_BYTES = 4 * _GIB  # generous for the largest step, the graphs and the CUDA context
_MIN_CACHE_HEADS = 3  # so that a head takes at most a quarter of what the KV cache would have

log = logging.getLogger(__name__)


class NoHeadError(StartupError):
    """The checkpoint has no MTP head that could be served."""


def load_draft_head(
    kind: HeadKind, model: LoadedModel, source: ModelSource, target_source: ModelSource
) -> DraftHead:
    """`source` is the head's own."""
    target, (target_config, _) = _target_of(model), read_text_config(target_source)
    with config_errors(unless=DEVICE_ERRORS):
        check_family(source.raw_config, target_source.raw_config)
        head = DRAFT_HEADS[kind].load()(target, _build(model, source), source, target_config)
    return _loaded(head, model, source, source.checkpoint(model.dtype))


def load_mtp_head(model: LoadedModel, source: ModelSource) -> DraftHead:
    if (found := mtp_head_class(source.raw_config)) is None:
        reason = "is not implemented for this family"
        raise NoHeadError(f"it {reason}" if mtp_layer_count(source.raw_config) else "it has none")
    target, (config, _) = _target_of(model), read_text_config(source)
    with config_errors(unless=DEVICE_ERRORS):
        head = found.load()(target, _build(model, source), config)
    checkpoint = source.checkpoint(model.dtype, optional_files=MTP_FILES)
    if checkpoint and (name := head.enorm.weight.name) not in checkpoint:
        raise NoHeadError(f"the weight files have no {name}")
    if not (checkpoint or mtp_layer_count(source.raw_config)):
        raise NoHeadError("config.json does not mention one")
    return _loaded(head, model, source, checkpoint)


def mtp_head_if_possible(model: LoadedModel, source: ModelSource) -> DraftHead | None:
    """Nobody asked for it, so nothing about it may stop start-up. All ranks decide alike."""
    is_promised, head = bool(mtp_layer_count(source.raw_config)), None
    if not (is_promised or mtp_head_class(source.raw_config)):
        return None
    try:
        head = _leaving_room(lambda: load_mtp_head(model, source), model, source)
    except NoHeadError as error:
        if is_promised:
            log.info("the MTP head that config.json promises is not served: %s", error.message)
    except Exception as error:  # such as a lack of memory, or a format that the loader misreads
        log.warning("the model is served without an MTP head: %s", error)
    if model.ranks.all_reduce_min(head is not None):
        return head
    if head:
        log.warning("the model is served without an MTP head: another shard could not load it")
    del head
    if model.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
    return None


def _target_of(model: LoadedModel) -> CausalLM:
    if not isinstance(model.decoder, CausalLM):
        raise NoHeadError(f"a draft head needs a native model, and the tier is {model.tier}")
    if model.ranks.pp_size > 1:
        raise NoHeadError("a draft head cannot be used with --pipeline-parallel-size")
    return model.decoder


def _build(model: LoadedModel, source: ModelSource) -> BuildContext:
    quant_method = quant_method_for(source.scheme, source.online_quantization)
    place = (source.ops, model.dtype, source.device, source.ranks, quant_method)
    return BuildContext(*place, model.traits.max_positions, source.fp8_cache, source.fast_paths)


def _loaded(
    head: DraftHead, model: LoadedModel, source: ModelSource, checkpoint: Checkpoint | None
) -> DraftHead:
    scheme, online = source.scheme, source.online_quantization
    bits = bits_of(like) if (like := scheme.like if scheme else online) else None
    count = sum(math.prod(parameter.shape) for _, parameter in head.named_parameters())
    check_weights_fit(count, model.dtype, source.device, source.ranks.world_size, bits=bits)
    with phase("loading the draft head"):
        head.load_weights(checkpoint or RandomWeights(source.device, model.dtype))
    if checkpoint and (unused := unused_tensors(checkpoint, scheme)) and source.ranks.tp_rank == 0:
        log.warning(
            "%d weights of the draft head are not used, such as %s", len(unused), min(unused)
        )
    return head


def _leaving_room(
    load: Callable[[], DraftHead], model: LoadedModel, source: ModelSource
) -> DraftHead:
    """The KV cache is sized only at warm-up, when it is too late to give a head's memory back."""
    if model.device.type != "cuda":
        return load()
    before = torch.cuda.memory_allocated()
    head = load()
    head_bytes = torch.cuda.memory_allocated() - before
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    share = source.config.cache.cuda_memory_fraction / ranks_per_gpu(model.ranks.local_world_size)
    left = min(free, int(total * share) - torch.cuda.memory_reserved())
    check_room(left, head_bytes, _longest_row_bytes(model, head, source))
    return head


def _longest_row_bytes(model: LoadedModel, head: DraftHead, source: ModelSource) -> int:
    """With --max-total-tokens, a smaller KV cache than this stops start-up."""
    groups, group_ids = model.traits.cache_groups, model.traits.cache_group_ids
    kinds = [(groups[group_ids[cache.spec]], cache) for cache in model.decoder.caches]
    full = [cache for group, cache in kinds if group.kind == group.KIND_FULL]
    page_bytes = sum(cache.page_bytes for cache in (*full, *head.caches))
    return pages_for(source.config.scheduler.max_total_tokens or 0) * page_bytes


def check_room(left_bytes: int, head_bytes: int, longest_row_bytes: int) -> None:
    """`left_bytes` are free with the head loaded."""
    if left_bytes < _STEP_BYTES + max(_MIN_CACHE_HEADS * head_bytes, longest_row_bytes):
        raise StartupError(
            f"its {head_bytes / _GIB:.1f} GiB would leave only {left_bytes / _GIB:.1f} GiB for "
            "steps and the KV cache; --speculative-method mtp loads it regardless"
        )
