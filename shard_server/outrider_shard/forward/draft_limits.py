"""The shapes that a pass with drafts may have. Each needs its own graphs."""

from outrider_shard.models.model import LoadedModel

# With more rows a pass is bound by arithmetic, and a draft costs about as much as a token.
_MAX_GPU_ROWS = 64
_MAX_CPU_ROWS = 16
_PREFILL_DRAFTS = 4


def draft_counts(model: LoadedModel) -> list[int]:
    """The numbers of draft tokens that a pass may have."""
    most = model.draft_tokens
    return sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0})


def prefill_draft_count(model: LoadedModel) -> int:
    """The one of `draft_counts` that has graphs beside a prompt's chunks."""
    return min(model.draft_tokens, _PREFILL_DRAFTS)


def max_draft_rows(model: LoadedModel) -> int:
    return _MAX_GPU_ROWS if model.device.type == "cuda" else _MAX_CPU_ROWS
