"""Makes a transformers model's position embeddings go by the positions that it is given.

BART and its copies count a sequence's tokens themselves, and RoBERTa's count starts after its
padding token. In a batch of many requests, either would be wrong.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from outrider_shard.errors import UnsupportedError
from outrider_shard.models.transformers.hooks import current_positions, forward_hidden

_SAMPLE_TOKENS = 8


class PositionTable(nn.Module):
    """What a position embedding gives for a whole context, looked up by the tokens' positions."""

    table: Tensor  # [..., positions, width]

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.register_buffer("table", table, persistent=False)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.table.index_select(-2, current_positions())


class _Captured(Exception):
    """Ends a forward pass as soon as a module has given its output."""


def tabulate_positions(model: Any, positions: int, undo: ExitStack) -> int:
    """Swaps each position embedding for a `PositionTable`. Gives the positions that they have."""
    for name, module in list(model.named_modules()):
        if "position" not in name.rpartition(".")[2] or any(module.children()):
            continue
        inputs, sample = _call(model, module, torch.arange(10, 10 + _SAMPLE_TOKENS))
        if not isinstance(sample, Tensor) or sample.shape[-2:-1] != (_SAMPLE_TOKENS,):
            continue
        if type(module) is nn.Embedding:  # a config counts the rows before the first position too
            positions = min(positions, module.num_embeddings - int(inputs[0].min()))
        _, table = _call(model, module, torch.full((positions,), 20))
        if not table[..., :_SAMPLE_TOKENS, :].equal(sample):
            raise UnsupportedError("its position embeddings depend on more than the position")
        model.set_submodule(name, PositionTable(table))
        undo.callback(model.set_submodule, name, module)
    return positions


def _call(model: Any, module: nn.Module, ids: Tensor) -> tuple[Any, ...]:
    """The module's inputs and output, if it is called, when the model numbers the tokens itself."""

    def capture(module: nn.Module, inputs: Any, output: Any) -> None:
        raise _Captured(inputs, output)

    try:
        with module.register_forward_hook(capture):
            forward_hidden(model, ids.to(model.device), None)
    except _Captured as captured:
        return captured.args
    return None, None
