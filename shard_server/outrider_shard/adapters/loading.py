"""The adapters that a model starts with, and the room that it makes for later ones."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from outrider_shard.adapters.files import read_adapter
from outrider_shard.adapters.sites import Sites
from outrider_shard.adapters.sources import fetch_adapter, naming
from outrider_shard.adapters.store import AdapterStore
from outrider_shard.models.source import Source

log = logging.getLogger(__name__)


@contextmanager
def loading_adapters(source: Source, dtype: torch.dtype) -> Iterator[AdapterStore | None]:
    """Around the building of the model. Their ranks size its slots, and then they are cut to it."""
    settings, first = source.settings, {}
    if not settings.has_adapters:
        yield None
        return
    for named in settings.lora_adapters:
        with naming(named):
            first[named] = read_adapter(fetch_adapter(named.source))
    slot_count, later_rank = settings.lora_slots, settings.max_lora_rank
    if not settings.runtime_adapters:
        slot_count, later_rank = min(slot_count, len(first)), 0
    sites = Sites(
        slot_count, [*first.values()], later_rank, dtype, source.device, source.fast_paths
    )
    store = AdapterStore(sites, settings.runtime_adapters)
    yield store
    for named in settings.lora_adapters:
        store.add_first(named, first.pop(named))
    log.info("adapters: %d, of which %d can run at once", len(store.listed), slot_count)
