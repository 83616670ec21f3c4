"""Tensor parallelism for a transformers model, by its config's `tp_plan`.

At first every split layer gathers its outputs or slices its inputs, so the model's code sees whole
rows, and is right whatever it does with them. Where the plan pairs `colwise` with `rowwise`, the
gathering is then left out, but only if a trial shows that the code between them allows it. A norm
that spans heads does not, nor do fewer KV heads than shards.
"""

import logging
import re
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.errors import TooManyShardsError
from outrider_shard.models.transformers.attention import attend_causally, sample_prompt
from outrider_shard.models.transformers.hooks import forward_hidden, use_attention
from outrider_shard.models.transformers.layers import ParallelExperts, ParallelLinear, Sharding
from outrider_shard.models.transformers.probes import are_close

_TRIAL_TOKENS = 8

_Call = tuple[tuple[Any, ...], dict[str, Any], Any]  # a module's arguments, and its result

log = logging.getLogger(__name__)


def planned_sharding(model: Any, name: str) -> Sharding:
    """How the plan splits the linear layer of this name."""
    style = _style(model, name)
    if style.startswith("embedding"):
        return None
    return "outputs" if "colwise" in style else "inputs" if "rowwise" in style else None


def check_plan(model: Any, tp_size: int) -> None:
    """Needs no weights."""
    head = model.get_output_embeddings()
    layers = (name for name, module in model.named_modules() if module is not head)
    if not any(planned_sharding(model, name) for name in layers):
        raise TooManyShardsError("transformers has no tensor parallel plan for it", 1)
    if (heads := getattr(model.config.get_text_config(), "num_attention_heads", tp_size)) < tp_size:
        raise TooManyShardsError(f"{heads} attention heads cannot be split {tp_size} ways", heads)


def drop_needless_gathers(model: Any, ranks: ParallelState, positions: int) -> None:
    """All ranks call it, and come to the same result. The model must be on our attention."""
    blocks = [block for block in model.modules() if _is_paired(model, block)]
    prompt = sample_prompt(model, _TRIAL_TOKENS, positions)
    watched = [one for block in blocks for one in (block, *_split(block, "inputs").values())]
    calls: dict[nn.Module, list[_Call]] = {module: [] for module in watched}

    def record(module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        calls[module].append((args, kwargs, result))

    with use_attention(_attend):
        with ExitStack() as hooks:
            for module in watched:
                hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
            expected = forward_hidden(model, *prompt)
        local = [one for one in blocks if ranks.all_reduce_min(_passes_trial(model, one, calls))]
        for block in local:
            _set_local(block, True)
        try:  # a block may also hand its heads on to a later one
            agrees = are_close(forward_hidden(model, *prompt), expected, model)
        except Exception:
            log.debug("the model failed on this rank's heads", exc_info=True)
            agrees = False
    if not ranks.all_reduce_min(agrees):
        while local:
            _set_local(local.pop(), False)
    log.info(
        "tensor parallelism: %d of the plan's %d paired blocks need no all-gather",
        *(len(local), len(blocks)),
    )


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
    if (slopes := options.get("alibi_slopes")) is not None and len(slopes) != query.shape[1]:
        raise ValueError("ALiBi is applied to all the heads at once")
    return attend_causally(query, key, value, mask, options)


class _Replay(nn.Module):
    """Stands in for a `rowwise` layer, so that a trial that fails on one rank blocks no other."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self._result = result
        self.given: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.given.append(x)
        return self._result.clone()


def _passes_trial(model: Any, block: nn.Module, calls: dict[nn.Module, list[_Call]]) -> bool:
    """Whether the block, on this rank's slices alone, computes its part of what it did whole."""
    ((name, last),) = _split(block, "inputs").items()
    _set_local(block, True)
    try:
        ((args, kwargs, expected),), (((whole,), _, result),) = calls[block], calls[last]
        block.set_submodule(name, replay := _Replay(result))
        actual = block(*args, **kwargs)
        (given,), wanted = replay.given, whole[..., last.part.inputs.within_whole]
        results = (one[0] if isinstance(one, tuple) else one for one in (actual, expected))
        pairs = ((given, wanted), tuple(results))
        return all(
            one.shape == other.shape and are_close(one, other, model) for one, other in pairs
        )
    except Exception:
        log.debug("%s failed on this rank's slices", type(block).__name__, exc_info=True)
        return False
    finally:
        block.set_submodule(name, last)
        _set_local(block, False)


def _is_paired(model: Any, block: nn.Module) -> bool:
    """Whether all that is split within it are its own `colwise` layers, and one `rowwise`."""
    first, last = (list(_split(block, side).values()) for side in ("outputs", "inputs"))
    if not first or len(last) != 1:
        return False
    split = [
        one
        for one in block.modules()
        if isinstance(one, ParallelExperts) or (isinstance(one, ParallelLinear) and one.sharding)
    ]
    styles = {_style(model, one.part.name) for one in first + last}
    return len(split) == len(first) + 1 and styles == {"colwise", "rowwise"}


def _split(block: nn.Module, side: str) -> dict[str, ParallelLinear]:

    return {
        name: one
        for name, one in block.named_children()
        if isinstance(one, ParallelLinear) and one.sharding == side
    }


def _set_local(block: nn.Module, is_local: bool) -> None:
    for linear in (_split(block, "outputs") | _split(block, "inputs")).values():
        linear.is_local = is_local


def _style(model: Any, name: str) -> str:
    plan = model.tp_plan or {}
    return str(plan.get(name) or plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name), ""))
