"""State-space layers in plain PyTorch."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.linear_attention.reference import CONV_KERNEL_SIZE, runs_of_slots
from outrider_kernels.state_space.base import StateSpace
from outrider_kernels.state_space.spec import ConvWeights, GatedNorm, ScanWeights, StateSpaceSpec


class TorchStateSpace(StateSpace):
    """The reference, token by token. As the fallback it takes `chunk_tokens` at a time."""

    def __init__(self, spec: StateSpaceSpec, page_tokens: int, chunk_tokens: int = 1) -> None:
        super().__init__(spec)
        self._page_tokens = page_tokens
        self._chunk_tokens = chunk_tokens

    def convolve(
        self,
        x: Tensor,
        conv: ConvWeights,
        cache: Tensor,
        out: Tensor,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        size = CONV_KERNEL_SIZE
        rings = cache[:, : self._spec.conv_floats].unflatten(1, (size, -1))
        for span, position, ring in self._chunks(rings):
            new = x[span].float() * gates[0][span] if gates else x[span].float()
            inputs = torch.cat([ring.roll(-position, 0), new])
            ring[:] = inputs[-size:].roll(position + len(new), 0)
            y = conv.bias
            for index, tap in enumerate(conv.taps, 1):
                y = y + inputs[index : index + len(new)] * tap
            out[span] = y * gates[1][span] if gates else functional.silu(y)

    def scan(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        gates: Tensor | None,
        weights: ScanWeights,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        spec = self._spec
        heads = (spec.groups, spec.heads // spec.groups)
        states = cache[:, spec.conv_floats :][:, : spec.channels * spec.state_size]
        rates, skip = weights.decay_rates.view(*heads, 1, -1), weights.skip.view(*heads, 1)
        recur = _recur_in_parallel if spec.is_mamba2 and self._chunk_tokens > 1 else _recur
        for span, _, state in self._chunks(states.unflatten(1, (*heads, spec.head_dim, -1))):
            step = functional.softplus(dt[span] + weights.dt_bias).clamp(*weights[3:])
            step, xs = step.unflatten(1, (*heads, 1)), x[span].float().unflatten(1, (*heads, -1))
            bs, cs = (one[span].float().unflatten(1, (spec.groups, 1, 1, -1)) for one in (b, c))
            y = recur(state, -rates * step[..., None], (step * xs)[..., None], bs, cs)
            y = (y + skip * xs).flatten(1)
            out[span] = y if gates is None else y * functional.silu(gates[span].float())

    def _normalize(self, y: Tensor, gates: Tensor, norm: GatedNorm) -> None:
        for rows, z in zip(*(one.split(self._chunk_tokens) for one in (y, gates)), strict=True):
            groups = (rows * functional.silu(z.float())).view(-1, norm.group_size)
            normed = torch.rms_norm(groups, [norm.group_size], None, norm.eps)
            rows[:] = normed.view_as(rows) * norm.weight

    def _chunks(self, cache: Tensor) -> Iterator[tuple[slice, int, Tensor]]:
        """Some tokens, the first one's position, and the state before it, to update in place."""
        for span, position, state in runs_of_slots(self._sequences, self._page_tokens, cache):
            for start in range(span.start, span.stop, self._chunk_tokens):
                chunk = slice(start, min(start + self._chunk_tokens, span.stop))
                yield chunk, position + start - span.start, state


def _recur(state: Tensor, log_decay: Tensor, x: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`state` is [groups, heads, head_dim, state_size]. A token of the others broadcasts to it."""
    steps = zip(log_decay.exp(), x, b, c, strict=True)
    return torch.stack([(state.mul_(a).add_(x * b) * c).sum(3) for a, x, b, c in steps])


def _recur_in_parallel(state: Tensor, log_decay: Tensor, x: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """The same by matrix products, where a head has one decay."""
    log_decay, x, b, c = (one.flatten(3).movedim(0, 2) for one in (log_decay, x, b, c))
    since_start = log_decay.cumsum(2).exp()
    # [i, j]: the decay from token j to token i. A difference of two sums would lose small ones.
    between = log_decay.expand(-1, -1, -1, x.shape[2]).tril(-1).cumsum(2).exp().tril()
    y = c @ state.mT * since_start + (c @ b.mT * between) @ x
    state.mul_(since_start[:, :, -1:]).add_((x.mT * between[:, :, -1:]) @ b)
    return y.movedim(2, 0)
