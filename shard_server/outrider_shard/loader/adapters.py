"""The adapters that a model starts with, and the room that it makes for later ones."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch

from outrider_runtime.config import LoRAConfig, LoRASource
from outrider_runtime.errors import StartupError
from outrider_shard.lora.base_model import check_family
from outrider_shard.lora.files import bare_name, read_adapter, read_config
from outrider_shard.lora.layers import LoRALayers
from outrider_shard.lora.sources import fetch_adapter, naming
from outrider_shard.lora.store import AdapterStore
from outrider_shard.models.source import ModelSource

log = logging.getLogger(__name__)


class Adaptable(Protocol):
    """A model whose linear layers take adapters."""

    @property
    def other_stage_prefixes(self) -> Sequence[str]: ...

    def enable_lora(self, adapters: AdapterStore) -> None: ...


@contextmanager
def loading_adapters(source: ModelSource, model: Adaptable, dtype: torch.dtype) -> Iterator[None]:
    """Around `load_weights`. Their ranks size the model's slots, and then they are cut to it."""
    lora, first = source.config.lora, {}
    if not lora.has_adapters:
        yield
        return
    for named in lora.lora_adapters:
        with _trying(named, lora):
            adapter_config = read_config(folder := fetch_adapter(named.source))
            check_family(adapter_config, source.raw_config, reads_base=True)
            first[named] = read_adapter(folder, adapter_config)
    slot_count, later_rank = lora.lora_slots, lora.max_lora_rank
    if not lora.runtime_adapters:
        slot_count, later_rank = min(slot_count, len(lora.lora_adapters)), 0
    remote = tuple(map(bare_name, model.other_stage_prefixes))
    lora_layers = LoRALayers(
        slot_count, [*first.values()], later_rank, dtype, source.device, source.fast_paths, remote
    )
    store = AdapterStore(lora_layers, source.raw_config, lora.runtime_adapters, lora.lora_adapters)
    model.enable_lora(store)
    yield
    for named in list(first):
        with _trying(named, lora):
            store.add_first(named, first.pop(named))
    log.info("adapters: %d, of which %d can run at once", len(store.listed), slot_count)


@contextmanager
def _trying(named: LoRASource, lora: LoRAConfig) -> Iterator[None]:
    """After a crash, one adapter's loss must not keep the others and the base from serving."""
    try:
        with naming(named):
            yield
    except StartupError as error:
        if not lora.is_restart:
            raise
        log.warning("%s", error.message)
