"""The index arithmetic in plain PyTorch: the reference, and what a CPU runs.

The last of all rows pads graphs. It may repeat in `rows`, and then what is kept for it is any of
the values written. Ids, rows and positions are int64.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.paged_tokens import PagedTokens

NO_TOKEN = -1


class RowState(NamedTuple):
    """Each row's last token, which the model has not computed yet."""

    last_tokens: Tensor  # [all rows]
    computed_tokens: Tensor  # [all rows]: the last token's position


class HeadState(NamedTuple):
    """What a draft head keeps for each row."""

    features: Tensor  # [all rows, ring, feature_size]: a ring by position
    first_positions: Tensor  # [all rows]: the KV before these is shared, and must not be written


class DraftInputs(NamedTuple):
    """What a head drafts from, for rows whose last tokens are at position n."""

    last_tokens: Tensor  # [rows]
    features: Tensor  # [rows, feature_size]: at n - 1
    positions: Tensor  # [1 + count, rows]: from n on
    step_positions: Tensor  # [1 + count, rows]: from n - 1 on, or from the row's first position


class FixedLength(NamedTuple):
    """Rows accept a fixed number of drafts on average, whether they are right or not."""

    drafts: Tensor  # [1], float64
    fractions: Tensor  # [all rows], float64: what each is still owed
    is_exempt: Tensor  # bool, by index in `rows`: these accept the drafts that are right


def slots(tokens: PagedTokens) -> Tensor:
    """Each token's KV slot."""
    page_table, rows, positions, page_tokens = tokens
    pages = page_table[rows, positions // page_tokens]
    return (positions % page_tokens).add_(pages, alpha=page_tokens)


def draft_inputs(state: RowState, head: HeadState, rows: Tensor, count: int) -> DraftInputs:
    lasts = state.computed_tokens[rows]
    before, offsets = lasts - 1, torch.arange(1 + count, device=rows.device)[:, None]
    features = head.features[rows, before % head.features.shape[1]]
    steps = torch.maximum(before, head.first_positions[rows]) + offsets
    return DraftInputs(state.last_tokens[rows], features, lasts + offsets, steps)


def tokens_to_verify(state: RowState, rows: Tensor, drafts: Tensor) -> tuple[Tensor, Tensor]:
    """The ids and the positions, [rows * (1 + count)], of each row's last token and its drafts."""
    ids = torch.cat([state.last_tokens[rows][:, None], drafts], 1)
    offsets = torch.arange(ids.shape[1], device=rows.device)
    return ids.flatten(), (state.computed_tokens[rows][:, None] + offsets).flatten()


def previous_features(
    head: HeadState, features: Tensor, rows: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each token of a pass: the features, the row and the position of the token before it.

    In place of a shared position, it gives position 0 of the padding row.
    """
    positions = positions - 1
    previous = head.features[rows, positions % head.features.shape[1]]
    if len(rows) > 1:
        previous[1:] = torch.where((rows[1:] == rows[:-1])[:, None], features[:-1], previous[1:])
    is_shared = positions < head.first_positions[rows]
    rows = rows.masked_fill(is_shared, len(head.features) - 1)
    return previous, rows, positions.masked_fill_(is_shared, 0)


def keep_features(head: HeadState, features: Tensor, rows: Tensor, positions: Tensor) -> None:
    """Writes the tokens' features to their rows' rings. Of a long chunk, only the last fit."""
    if len(rows) > (ring := head.features.shape[1]):
        earlier = rows[:-ring].masked_fill(rows[:-ring] == rows[ring:], len(head.features) - 1)
        rows = torch.cat([earlier, rows[-ring:]])
    head.features[rows, positions % ring] = features


def accept(
    state: RowState,
    rows: Tensor,
    advances: Tensor,
    drafts: Tensor,
    sampled: tuple[Tensor, Tensor],
    fixed: FixedLength | None,
) -> tuple[Tensor, Tensor]:
    """Keeps each row's sampled tokens up to its first wrong draft, and sets its last token.

    advances: [rows]: 1, or 0 for padding. sampled: ids and logprobs, each [rows, 1 + count].
    Returns how many tokens each row keeps, which the caller must add to `computed_tokens`, and
    [rows, 1 + count, 2] in float32: the ids, with `NO_TOKEN` for the rest, and the logprobs.
    """
    (token_ids, logprobs), count = sampled, drafts.shape[1]
    accepted = (token_ids[:, :-1] == drafts).cumprod(1).sum(1)
    if fixed:
        due = fixed.fractions[rows] + fixed.drafts
        fixed.fractions[rows] = due.frac()
        accepted = torch.where(fixed.is_exempt[: len(rows)], accepted, due.long().clamp_(max=count))
    counts = (accepted + 1) * advances
    state.last_tokens[rows] = token_ids.gather(1, accepted[:, None])[:, 0]
    is_rejected = torch.arange(1 + count, device=rows.device) >= counts[:, None]
    return counts, torch.stack([token_ids.float().masked_fill_(is_rejected, NO_TOKEN), logprobs], 2)
