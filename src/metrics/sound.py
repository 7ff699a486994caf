"""A measure on sound. Clips are `[channels, samples]`."""

import math

import torch
from torch import Tensor

_BEST_SNR = 100.0
_WINDOW = 1024


def snr(clip: Tensor, original: Tensor) -> float:
    """On the magnitudes of the spectrogram, since a vocoder's phases move freely and unheard."""
    size = min(_WINDOW, clip.shape[-1])
    window = torch.hamming_window(size, device=clip.device)
    got, wanted = (
        torch.stft(
            each, size, max(1, size // 4), window=window, pad_mode="constant", return_complex=True
        ).abs()
        for each in (clip, original)
    )
    signal, noise = (each.square().sum().item() for each in (wanted, got - wanted))
    if not (signal and noise):
        return 0 if noise else _BEST_SNR
    return min(10 * math.log10(signal / noise), _BEST_SNR)
