"""State-space layers with random weights, and their outputs by the papers' equations."""

import numpy as np
import torch
from torch.nn import functional

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.state_space import ConvWeights, GatedNorm, Mamba2Weights, ScanWeights

PAGE_TOKENS = 16


class Layer:
    """Its inputs are z, the convolution's, and dt. Mamba also has B and C. LFM2 has B, C and x."""

    def __init__(self, spec, device, norm_groups=1, dt_limits=(0.002, 1.5)):
        torch.manual_seed(0)
        self.spec, self.device = spec, device
        heads, size = spec.heads, spec.state_size
        self.widths = [spec.channels, spec.conv_channels, heads]
        self.widths += [] if spec.is_mamba2 or not size else [size, size]
        self.kernel = torch.randn(spec.conv_channels, 1, 4 if size else 3, device=device) / 2
        conv = ConvWeights.of(self.kernel, torch.randn(spec.conv_channels, device=device))
        rates = 2 * torch.rand((heads,) if spec.is_mamba2 else (heads, size), device=device)
        dt_bias, skip = torch.linspace(-6, 1, heads).to(device), torch.randn(heads, device=device)
        weight = torch.randn(spec.channels, device=device)
        norm = norm_groups and GatedNorm(weight, spec.channels // norm_groups, 1e-3)
        scan = ScanWeights(rates, dt_bias, skip, *dt_limits)
        self.weights = Mamba2Weights(conv, scan, norm or None)

    def run(self, kernel, projected, cache, out):
        if self.spec.is_mamba2:
            kernel.mamba2(projected, self.weights, cache, out)
        elif self.spec.state_size:
            (gates, x, dt, b, c), mixed = projected.split(self.widths, 1), torch.empty_like(out)
            kernel.convolve(x, self.weights.conv, cache, mixed)
            kernel.scan(mixed, dt, b, c, gates, self.weights.scan, cache, out)
        else:
            kernel.short_conv(projected, self.weights.conv, cache, out)

    def expected(self, projected):
        """For one whole sequence."""
        spec, (_, (rates, dt_bias, skip, *limits), norm) = self.spec, self.weights
        gates, x, dt, *b_c = projected.float().split(self.widths, 1)
        if not spec.state_size:
            return x * self._convolved(gates * dt)
        x = functional.silu(self._convolved(x))
        b_c = b_c or x[:, spec.channels :].chunk(2, 1)
        b, c = (one.unflatten(1, (spec.groups, 1, -1)) for one in b_c)
        dt = functional.softplus(dt + dt_bias).clamp(*limits)[..., None]
        x = x[:, : spec.channels].unflatten(1, (spec.heads, -1))
        y, state = skip[:, None] * x, 0
        for token in range(len(x)):
            decay = (-rates.view(spec.heads, -1) * dt[token]).exp()
            decay = decay.repeat_interleave(spec.head_dim, 0).unflatten(0, (spec.groups, -1))
            state = state * decay + (dt[token] * x[token]).view(spec.groups, -1, 1) * b[token]
            y[token] += (state * c[token]).sum(2).view(spec.heads, -1)
        y, gates = y.flatten(1), functional.silu(gates)
        if not (spec.is_mamba2 and norm):
            return y * gates
        groups = (y * gates).reshape(-1, norm.group_size)
        return torch.rms_norm(groups, [norm.group_size], None, norm.eps).view(y.shape) * norm.weight

    def _convolved(self, x):
        padded = functional.pad(x.T, (self.kernel.shape[2] - 1, 0))
        return functional.conv1d(padded, self.kernel, self.weights.conv.bias, groups=x.shape[1]).T


class Rows:
    """Rows that all have the same tokens, so that any can resume from another's checkpoint."""

    def __init__(self, layer, dtype, slots):
        self.layer, device = layer, layer.device
        self.table = torch.tensor(slots, dtype=torch.int32, device=device)
        torch.manual_seed(1)
        self.inputs = torch.randn(len(slots[0]) * PAGE_TOKENS, sum(layer.widths)).to(device, dtype)
        # The slots lie apart, as in a pool that they share with KV pages.
        shape = layer.spec.cache_shape(2 * int(self.table.max()) + 2)
        self.cache = torch.full(shape, torch.nan, device=device)[::2]
        self.expected = layer.expected(self.inputs)

    def step(self, kernel, chunks, padding=0, first=0):
        """Runs (row, start, end) of each chunk. Gives the outputs, and what they should be.

        As in a graph, tokens before the `first` and in the `padding` belong to another kernel.
        """
        rows, starts, ends = np.array(chunks).T
        computed, counts = np.zeros(len(self.table), np.int64), ends - starts
        computed[rows[counts > 0]] = starts[counts > 0]
        arrays = (computed, np.pad(rows, (0, padding)), first + np.r_[0, counts.cumsum()])
        tensors = [torch.as_tensor(one).to(self.layer.device) for one in arrays]
        kernel.plan(SequenceBatch(self.table, *tensors, counts, ends))
        positions = np.concatenate([np.arange(start, end) for _, start, end in chunks])
        projected = self.inputs[np.pad(positions, (first, padding))]
        out = projected.new_full((len(projected), self.layer.spec.channels), 7.0)
        self.layer.run(kernel, projected, self.cache, out)
        before, own, after = out.split([first, len(positions), padding])
        assert (before == 7).all() and (after == 7).all()
        return own.float(), self.expected[positions]
