"""A pooling decoder's last hidden states, which it caches under the page ids of group 0."""

import torch
from torch import Tensor

from outrider_shard.layers.cache_spec import PAGE_TOKENS
from outrider_shard.models.model import LoadedModel


def hidden_state_page_bytes(model: LoadedModel) -> int:
    """0 unless the model pools more than its last token, and this is its last stage."""
    if not (model.pooler and model.pooler.needs_all_tokens and model.ranks.is_last_pp_rank):
        return 0
    return PAGE_TOKENS * model.pooler.hidden_size * _dtype(model).itemsize


def new_hidden_state_cache(model: LoadedModel, page_count: int) -> Tensor | None:
    """[pages, tokens, hidden_size], with the scratch page."""
    if not (model.pooler and hidden_state_page_bytes(model)):
        return None
    shape = (page_count + 1, PAGE_TOKENS, model.pooler.hidden_size)
    return torch.empty(shape, dtype=_dtype(model), device=model.device)


def _dtype(model: LoadedModel) -> torch.dtype:
    """That which the pooler reads without a copy."""
    return model.dtype if model.device.type == "cuda" else torch.float32
