"""The front of a speech encoder: Whisper's log-mel spectrogram, and convolutions over time."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.weights.readers import Weights

HOP_SAMPLES = 160
_WINDOW_SAMPLES, _HIGHEST_HZ = 400, 8000
MARGIN_SAMPLES = _WINDOW_SAMPLES // 2
_DECADES = 8  # of power that are kept, below a clip's loudest bin
# Slaney's mel scale is linear up to this point, and logarithmic above it.
_KNEE_HZ, _KNEE_MELS, _MELS_PER_LOG = 1000, 15, 27 / math.log(6.4)
_KERNEL_FRAMES = 3


class LogMelSpectrogram:
    """As transformers' `WhisperFeatureExtractor` computes it, in float32."""

    def __init__(self, mel_bins: int, device: torch.device) -> None:
        check_positive(num_mel_bins=mel_bins)
        self._window = torch.hann_window(_WINDOW_SAMPLES, dtype=torch.float32, device=device)
        self._filters = _mel_filters(mel_bins).to(device)

    def __call__(self, samples: Tensor) -> Tensor:
        """From [clips, samples] at 16 kHz to [clips, frames, mel bins]."""
        decades = self.decades(functional.pad(samples, (MARGIN_SAMPLES,) * 2, "reflect"))
        return self.normalized(decades, decades.amax((1, 2), keepdim=True))

    def decades(self, padded: Tensor) -> Tensor:
        """The power's logarithm, of samples that have `MARGIN_SAMPLES` more at both ends."""
        frames = padded.unfold(1, _WINDOW_SAMPLES, HOP_SAMPLES)[:, :-1]
        spectrum = torch.fft.rfft(frames * self._window)
        power: Tensor = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)
        return (power @ self._filters).clamp_(min=1e-10).log10_()

    def normalized(self, decades: Tensor, loudest: Tensor) -> Tensor:
        """In place. `loudest` is the largest value in the whole clip."""
        return decades.clamp_(min=loudest - _DECADES).add_(4).div_(4)


def _mel_filters(count: int) -> Tensor:
    """[frequencies, count]: triangles of equal area, evenly spaced in mels."""
    mels = np.linspace(0, _KNEE_MELS + math.log(_HIGHEST_HZ / _KNEE_HZ) * _MELS_PER_LOG, count + 2)
    above_knee = np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG)
    corners = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above_knee)
    hertz = np.linspace(0, _HIGHEST_HZ, _WINDOW_SAMPLES // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    triangles = np.minimum((hertz - left) / (peak - left), (right - hertz) / (right - peak))
    return torch.from_numpy(triangles.clip(min=0) * 2 / (right - left)).float()


class GeluConv1d(Module):
    """GELU of a convolution over three frames, as one GEMM. Every rank has all of it."""

    def __init__(self, build: BuildContext, inputs: int, outputs: int, *, stride: int = 1) -> None:
        self.weight = Parameter(build.name("weight"), outputs, inputs, _KERNEL_FRAMES)
        self.bias = Parameter(build.name("bias"), outputs)
        self._ops, self._stride = build.ops, stride

    def load_weights(self, weights: Weights) -> None:
        self.weight.fill(self._ops.pack(self.weight.read(weights).mT.flatten(1)))
        self.bias.fill(self.bias.read(weights))

    def __call__(self, x: Tensor) -> Tensor:  # [clips, frames, channels]
        clips, _, channels = x.shape
        padded = functional.pad(x, (0, 0, 1, 1)).flatten(1)
        windows = padded.unfold(1, _KERNEL_FRAMES * channels, self._stride * channels)
        rows = windows.contiguous().flatten(0, 1)
        y = self._ops.linear_activated(rows, None, self.weight.data, self.bias.data, "gelu")
        return y.view(clips, -1, y.shape[1])
