"""The shard's spectrogram is that of transformers' feature extractor."""

import pytest
import torch
from transformers import WhisperFeatureExtractor

from outrider_shard.layers.audio import LogMelSpectrogram


@pytest.mark.parametrize("mel_bins", [80, 128])
def test_each_clip_of_a_batch_matches(device, mel_bins):
    noise = torch.randn(32_000, generator=torch.Generator().manual_seed(0))
    sweep = torch.sin(torch.linspace(0, 200, 32_000) ** 2)  # most of its bins are below the floor
    clips = torch.stack([0.3 * noise, 1e-3 * noise, sweep, torch.zeros(32_000)])
    clips[1, 9_000:] = 0
    extractor = WhisperFeatureExtractor(mel_bins, chunk_length=2)
    expected = extractor(list(clips.numpy()), sampling_rate=16_000, return_tensors="pt")
    ours = LogMelSpectrogram(mel_bins, device)(clips.to(device)).cpu()
    # On a GPU the FFT rounds otherwise, which shows in bins that are 80 dB below the loudest.
    assert (ours.mT - expected["input_features"]).abs().max() < (
        2e-3 if clips.device != device else 1e-5
    )
