"""Finds out, by running it, whether a transformers model is right on paged attention.

A batch holds the tokens of many requests as one sequence. So tokens must mix only in attention,
and their index in the batch must not matter. Each probe raises `UnsupportedError` if not.
"""

import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider_kernels.attention import AttentionSpec
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.cache_spec import PAGE_TOKENS, pages_for
from outrider_shard.layers.embedding import scale_logits
from outrider_shard.models.transformers.batching import alibi
from outrider_shard.models.transformers.hooks import (
    Mask,
    forward_hidden,
    forward_logits,
    use_attention,
)

_TOKENS = 8
_WIDEST_HEAD = 256
_PROBED_LAYERS = 4  # the first may have no RoPE, and in deep ones rounding adds up
# Arguments of an attention function that we apply, or that the mask already covers.
_KNOWN_OPTIONS = {"scaling", "softcap", "sliding_window", "position_ids", "cache_position"}


class LogitsTransform(NamedTuple):
    """How the model trims, scales and soft-caps its LM head's output."""

    vocab_size: int
    scale: float
    cap: float | None


class AttentionCall(NamedTuple):
    """What one call of the attention function asks for, with the heads of all ranks."""

    spec: AttentionSpec
    sinks: Tensor | None
    alibi_slopes: Tensor | None


def attend_to_self(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
    """An attention in which each token sees only itself."""
    return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2).contiguous()


def uses_attention_interface(model: Any) -> bool:
    """The implementation must be `UNMASKED`, which a model that does not use it may fail on."""
    calls = []

    def record(*arguments: Any) -> Tensor:
        calls.append(True)
        return attend_to_self(*arguments)

    with use_attention(record), suppress(AttributeError, TypeError):
        forward_hidden(model, *_prompt(model))
    return bool(calls)


def runs_without_masks(model: Any) -> bool:
    """The implementation must be `UNMASKED`."""
    with use_attention(attend_to_self), suppress(AttributeError, TypeError):
        forward_hidden(model, *_prompt(model))
        return True
    return False


def find_attention_calls(model: Any, positions: int) -> list[AttentionCall]:
    """Those of one forward pass. Each must come with a `Mask`."""
    found = []

    def record(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
        sinks, slopes = options.pop("s_aux", None), options.pop("alibi_slopes", None)
        dim = query.shape[3] + (0 if slopes is None else alibi.EXTRA_DIMS)
        if slopes is not None and positions > alibi.MAX_POSITIONS:
            raise UnsupportedError(f"it has ALiBi over more than {alibi.MAX_POSITIONS} tokens")
        # A model that has only eager attention goes by its mask alone.
        if not options.pop("is_causal") and model._supports_sdpa:
            raise UnsupportedError("its attention is not causal")
        for name, given in options.items():
            if name not in _KNOWN_OPTIONS and (isinstance(given, Tensor) or given):
                raise UnsupportedError(f"its attention takes {name}")
        if key.shape[2] != _TOKENS or not value.shape[3] <= dim <= _WIDEST_HEAD or dim % 2:
            raise UnsupportedError(f"its attention has keys of shape {list(key.shape[1:])}")
        sizes = (query.shape[1], key.shape[1], dim, PAGE_TOKENS, pages_for(positions))
        spec = AttentionSpec(
            *sizes,
            scale=options.get("scaling") or dim**-0.5,
            dtype=value.dtype,
            device=value.device,
            window=_window(mask, positions),
            softcap=options.get("softcap"),
            has_sinks=sinks is not None,
        )
        found.append(AttentionCall(spec, sinks, slopes))
        return attend_to_self(query, key, value, mask, options)

    with use_attention(record):
        forward_hidden(model, *_prompt(model))
    specs = {call.spec for call in found}
    if len(specs) > len({spec.window is None for spec in specs}):
        raise UnsupportedError("its layers differ in more than having a window")
    return found


def check_tokens_mix_only_in_attention(model: Any) -> None:
    ids, positions = _prompt(model)

    def poison_first(embedding: Any, inputs: Any, output: Tensor) -> Tensor:
        return output.index_fill(-2, positions[:1], torch.nan)

    with (
        use_attention(attend_to_self),
        model.get_input_embeddings().register_forward_hook(poison_first),
    ):
        hidden = forward_hidden(model, ids, positions)
    if not (hidden[0].isnan().any() and hidden[1:].isfinite().all()):
        raise UnsupportedError("its tokens also meet outside attention")


def check_position_ids_are_used(model: Any) -> None:
    """Some models ignore `position_ids` and count tokens, and some do not start at 0."""

    def queries_and_keys(ids: Tensor, positions: Tensor | None) -> Tensor:
        layers = []

        def record(query: Tensor, key: Tensor, *others: Any) -> Tensor:
            layers.append(torch.cat([query[0], key[0]]).transpose(0, 1).flatten(1))
            return attend_to_self(query, key, *others)

        with use_attention(record):
            forward_hidden(model, ids, positions)
        return torch.cat(layers[:_PROBED_LAYERS], 1)

    ids, positions = _prompt(model)
    backwards = queries_and_keys(ids.flip(0), positions.flip(0))
    # Llama 4's own count shows only after thousands of tokens.
    counts_slowly = getattr(model.config.get_text_config(), "attn_temperature_tuning", False)
    if counts_slowly or not are_close(backwards.flip(0), queries_and_keys(ids, None), model):
        raise UnsupportedError("it does not go by the positions that it is given")


def are_close(actual: Tensor, expected: Tensor, model: Any) -> bool:
    """Whether they differ by no more than a whole model's rounding error."""
    tolerance = max(8 * torch.finfo(model.dtype).eps, 1e-3)
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def find_logits_transform(model: Any) -> LogitsTransform:
    """Replaces the LM head's output by known numbers, to see what the model does to them."""
    known = torch.tensor([1e-4, 1e12, -40, -9, -1, 2, 13, 70], device=model.device)

    def replaced(head: Any, inputs: Any, output: Tensor) -> Tensor:
        return known[:, None].expand(output.shape).clone()

    with (
        use_attention(attend_to_self),
        model.get_output_embeddings().register_forward_hook(replaced),
    ):
        logits = forward_logits(model, *_prompt(model)).float()
    scale, highest = (logits[0, 0] / known[0]).item(), logits[1, 0].item()
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    transform = LogitsTransform(logits.shape[1], scale, highest if highest < 1e6 else None)
    if not torch.allclose(
        scale_logits(known.clone(), scale, transform.cap)[:, None], logits, rtol=1e-5
    ):
        raise UnsupportedError("it does more to its logits than scale and cap them")
    return transform


def is_free_of_host_syncs(model: Any) -> bool:
    prompt = _prompt(model)
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        with use_attention(attend_to_self):
            forward_hidden(model, *prompt)
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True


def _prompt(model: Any) -> tuple[Tensor, Tensor]:
    positions = torch.arange(_TOKENS, device=model.device)
    return positions + 10, positions


def _window(mask: Any, positions: int) -> int | None:
    if not isinstance(mask, Mask):
        raise UnsupportedError("it makes its own attention masks")
    last, zero = positions - 1, torch.tensor(0)
    queries = torch.tensor([0, 1, last // 3, last // 2, last - 1, last])[:, None]
    keys = torch.arange(positions)
    allowed, ages = mask.allows(zero, zero, queries, keys), queries - keys
    window = int(allowed[-1].sum())
    if not allowed.equal((ages >= 0) & (ages < window)):
        raise UnsupportedError("its attention mask is neither causal nor a sliding window")
    return window if window < positions else None
