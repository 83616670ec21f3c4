"""Runs a transformers model with our attention function, through its `AttentionInterface`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

# Attention implementations. With the first, the model makes no mask; with the second, a `Mask`.
UNMASKED, MASKED = "outrider", "outrider-probe"

# Takes queries, keys and values as [1, heads, tokens, dim], the mask and the other arguments.
# Gives [1, tokens, heads, dim].
AttentionFunction = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]

_attend: ContextVar[AttentionFunction] = ContextVar("attend")
_positions: ContextVar[Tensor] = ContextVar("positions")
current_attention, current_positions = _attend.get, _positions.get


class Mask(NamedTuple):
    """A model's attention mask, as a function instead of a tensor."""

    allows: Callable[[Any, Any, Tensor, Tensor], Tensor]  # by batch, head, query and key


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if options.get("is_causal") is None:  # as transformers' own attention reads it
        options["is_causal"] = getattr(module, "is_causal", True)
    return _attend.get()(query, key, value, attention_mask, options), None


for _name in (UNMASKED, MASKED):
    AttentionInterface.register(_name, _attention)
AttentionMaskInterface.register(MASKED, lambda mask_function, **_: Mask(mask_function))


@contextmanager
def use_attention(attend: AttentionFunction) -> Iterator[None]:
    """Within this context, a model with one of our attention implementations calls `attend`."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def forward_logits(model: Any, ids: Tensor, positions: Tensor | None) -> Tensor:
    position_ids = None if positions is None else positions[None]
    if positions is None:
        positions = torch.arange(len(ids), device=ids.device)
    token = _positions.set(positions)
    try:
        output = model(input_ids=ids[None], position_ids=position_ids, use_cache=False)
    finally:
        _positions.reset(token)
    logits: Tensor = output.logits
    return logits[0]


def forward_hidden(model: Any, ids: Tensor, positions: Tensor | None) -> Tensor:
    """The input of the model's LM head. The head is given no tokens, so it computes nothing."""
    captured: list[Tensor] = []

    def capture(lm_head: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        captured.append(inputs[0])
        return inputs[0][..., :0, :]

    with model.get_output_embeddings().register_forward_pre_hook(capture):
        forward_logits(model, ids, positions)
    return captured[0].reshape(len(ids), -1)
