"""Runs a transformers model up to its head, with a function of ours as its attention."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

# With the first, the model makes no mask. With the second, it passes on a `Mask`.
UNMASKED, MASKED = "outrider", "outrider-probe"

# Takes queries, keys and values as [1, heads, tokens, dim], the mask and the other arguments.
# Gives [1, tokens, heads, dim].
Attend = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]

_attend: ContextVar[Attend] = ContextVar("attend")


class Mask(NamedTuple):
    allows: Callable[[Any, Any, Tensor, Tensor], Tensor]  # by batch, head, query and key


class _HeadReachedError(Exception):
    pass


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
def attending(attend: Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def logits_of(model: Any, ids: Tensor, positions: Tensor | None) -> Tensor:
    position_ids = None if positions is None else positions[None]
    logits: Tensor = model(input_ids=ids[None], position_ids=position_ids, use_cache=False).logits
    return logits[0]


def hidden_of(model: Any, ids: Tensor, positions: Tensor | None) -> Tensor:
    """What the model gives its head, which is not run."""
    reached: list[Tensor] = []

    def stop(head: Any, inputs: tuple[Tensor, ...]) -> None:
        reached.append(inputs[0])
        raise _HeadReachedError

    with model.get_output_embeddings().register_forward_pre_hook(stop), suppress(_HeadReachedError):
        logits_of(model, ids, positions)
    return reached.pop().reshape(len(ids), -1)
