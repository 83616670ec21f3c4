"""Keeps the state of a transformers model's convolutions and recurrences in our state pages.

Such a layer runs transformers' code on a small cache of transformers', which is filled from the
pages and written back. Sequences that add equally many tokens, as all do in decoding, share a call.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import cache_utils

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.cache_spec import PAGE_TOKENS, LayerCache, StateCacheSpec
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.models.transformers.hooks import forward_hidden
from outrider_shard.models.transformers.probes import are_close

_SPEC = StateCacheSpec(1, 1, 1, 1)  # all layers form one group, and none is split by heads
_PROBED_CHUNKS = (5, 1, 3)


class _Call(NamedTuple):
    """Runs of tokens of one length, each of its own sequence."""

    tokens: Tensor  # [runs, length]: indices into the batch
    reads: Tensor | None  # [runs]: the pages of the states before them; None at position 0
    writes: Tensor  # [runs]


class RecurrentLayer(nn.Module):
    """In place of a module that maps [sequences, tokens, width] to one or more such tensors."""

    def __init__(self, original: nn.Module, sample: Tensor) -> None:
        super().__init__()
        self.original = original
        self._input_name = next(iter(inspect.signature(original.forward).parameters))
        self._calls: Sequence[_Call] = ()
        self._pages = torch.empty(0)
        self.isolates_tokens = False  # for probes: each token is a sequence of its own

        self._kinds = [(one.shape[1:], one.dtype) for one in self._run(sample, None)[1]]
        self._sizes = [shape.numel() for shape, _ in self._kinds]
        width = sum(self._sizes)
        self.cache = LayerCache(_SPEC, None, lambda n: (n, width), torch.float32, sample.device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs[self._input_name]
        if self.isolates_tokens:
            outputs = [one.transpose(0, 1) for one in self._run(hidden.transpose(0, 1), None)[0]]
        elif self._calls:
            outputs = self._run_calls(hidden)
        else:
            return self.original(*args, **kwargs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @contextmanager
    def using(self, calls: Sequence[_Call], pages: Tensor) -> Iterator[None]:
        self._calls, self._pages = calls, pages
        try:
            yield
        finally:
            self._calls, self._pages = (), torch.empty(0)

    def reads_every_state(self, sample: Tensor) -> bool:
        """Some start anew when they are given several tokens, which rounding may hide."""
        for index in range(len(self._sizes)):
            saved = torch.zeros(self.cache.shape(1), device=sample.device)
            saved.split(self._sizes, 1)[index].fill_(torch.nan)
            if not any(output.isnan().any() for output in self._run(sample, saved)[0]):
                return False
        return True

    def _run_calls(self, hidden: Tensor) -> list[Tensor]:
        outputs: list[Tensor] = []
        for tokens, reads, writes in self._calls:
            saved = None if reads is None else self._pages[reads]
            parts, states = self._run(hidden[0, tokens], saved)
            self._pages[writes] = torch.cat([state.flatten(1).float() for state in states], 1)
            outputs = outputs or [one.new_empty(*hidden.shape[:2], *one.shape[2:]) for one in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[0, tokens] = part
        return outputs

    @torch.no_grad()
    def _run(self, hidden: Tensor, saved: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the new states: the convolution's, and the recurrence's if any."""
        layer: Any = cache_utils.LinearAttentionLayer()
        if saved is not None:
            parts = zip(saved.split(self._sizes, 1), self._kinds, strict=True)
            conv, *recurrent = (one.unflatten(1, shape).to(dtype) for one, (shape, dtype) in parts)
            layer.update_conv_state(conv, conv_kernel_size=conv.shape[-1])
            for state in recurrent:
                layer.update_recurrent_state(state)
        layers = [layer] * (self.original.layer_idx + 1)  # type: ignore[operator]
        output = self.original(hidden, cache=cache_utils.Cache(layers=layers))
        states = (layer.conv_states[0], layer.recurrent_states[0])
        return _listed(output), [state for state in states if state is not None]


@contextmanager
def using_pages(
    layers: Sequence[RecurrentLayer], batch: ModelInput, caches: Sequence[Tensor]
) -> Iterator[None]:
    """Within this context, the layers take the tokens that they are given for those of `batch`."""
    calls = _plan_calls(batch) if layers else []
    with ExitStack() as stack:
        for layer, pages in zip(layers, caches, strict=True):
            stack.enter_context(layer.using(calls, pages))
        yield


def _plan_calls(batch: ModelInput) -> list[_Call]:
    """A run is a sequence's tokens that share a page. It follows the sequence's earlier runs."""
    table, rows, positions, _ = batch.paged(_SPEC)
    pages = (table[rows, at // PAGE_TOKENS] for at in (positions, (positions - 1).clamp(min=0)))
    described = enumerate(torch.stack([rows, *pages, positions], 1).tolist())
    earlier: Counter[int] = Counter()
    alike = defaultdict(list)
    for (row, write), run in groupby(described, lambda token: token[1][:2]):
        (first, (*_, read, position)), *others = run
        alike[earlier[row], 1 + len(others), position > 0].append((first, read, write))
        earlier[row] += 1
    calls = []
    for (_, length, has_state), runs in sorted(alike.items()):
        firsts, reads, writes = torch.tensor(runs, device=rows.device).T
        tokens = firsts[:, None] + torch.arange(length, device=rows.device)
        calls.append(_Call(tokens, reads if has_state else None, writes))
    return calls


def wrap_recurrent_layers(model: Any, undo: ExitStack) -> list[RecurrentLayer]:
    """Swaps each innermost module that takes a `cache` and has a convolution."""
    names = {module: name for name, module in model.named_modules() if _has_state(module)}
    seen: list[tuple[nn.Module, Tensor, Any]] = []

    def record(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        first = inspect.signature(module.forward).bind(*args, **kwargs).args[0]
        seen.append((module, first.clone(), [one.clone() for one in _listed(output)]))

    if not names:
        return []
    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        positions = torch.arange(sum(_PROBED_CHUNKS), device=model.device)
        forward_hidden(model, positions + 10, positions)
    if len(seen) > len({module for module, *_ in seen}):
        raise UnsupportedError("it runs a recurrent layer more than once")
    layers = []
    for module, hidden, expected in seen:
        layers.append(layer := RecurrentLayer(module, hidden))
        pairs = zip(_in_chunks(layer, hidden), expected, strict=True)
        agrees = all(are_close(ours, theirs, model) for ours, theirs in pairs)
        if not (agrees and layer.reads_every_state(hidden)):
            raise UnsupportedError("its recurrent layers cannot go on from a saved state")
        model.set_submodule(names[module], layer)
        undo.callback(model.set_submodule, names[module], module)
    return layers


@contextmanager
def isolating_tokens(layers: Sequence[RecurrentLayer]) -> Iterator[None]:
    """Within this context, no token reaches another through these layers."""
    for layer in layers:
        layer.isolates_tokens = True
    try:
        yield
    finally:
        for layer in layers:
            layer.isolates_tokens = False


def _in_chunks(layer: RecurrentLayer, hidden: Tensor) -> list[Tensor]:
    chunks = torch.arange(hidden.shape[1], device=hidden.device)[None].split(_PROBED_CHUNKS, 1)
    page = chunks[0].new_zeros(1)
    calls = [_Call(tokens, page if index else None, page) for index, tokens in enumerate(chunks)]
    with layer.using(calls, torch.empty(layer.cache.shape(1), device=hidden.device)):
        return _listed(layer(hidden))


def _has_state(module: nn.Module) -> bool:
    has_convolution = any(isinstance(one, nn.Conv1d) for one in module.modules())
    if not (has_convolution and hasattr(module, "layer_idx")):
        return False
    own, *inner = ("cache" in inspect.signature(one.forward).parameters for one in module.modules())
    return own and not any(inner)


def _listed(output: Any) -> list[Tensor]:
    return list(output) if isinstance(output, tuple) else [output]
