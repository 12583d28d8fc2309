"""Whisper's log-mel spectrograms. Transformers takes seconds to import, and without PyTorch loops over the frames."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pipeline.runtime.manifest import Array
from pipeline.tasks import audio

_FRAMES_A_PRODUCT, _SILENCE = 8, 1e-10
_HIGHEST = 8000  # hertz
_KNEE, _MELS_AT_KNEE, _LOG_A_MEL = 1000, 15, math.log(6.4) / 27  # Slaney's scale is linear up to the knee, in hertz


def _mel_filters(bins: int, bands: int, rate: int) -> Array:
    """Return triangles of equal area, as [bins, bands]."""
    mels = np.linspace(-_MELS_AT_KNEE, math.log(_HIGHEST / _KNEE) / _LOG_A_MEL, bands + 2)  # from the knee
    edges = _KNEE * np.where(mels < 0, 1 + mels / _MELS_AT_KNEE, np.exp(mels * _LOG_A_MEL))
    hertz, corners = np.linspace(0, rate // 2, bins), sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, own, [0, 2 / np.ptp(own), 0]) for own in corners], axis=1, dtype=np.float32)


class Spectrogram:
    """Gives what a `WhisperFeatureExtractor` with these settings does."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._rate, self._size, self._hop = (settings[key] for key in ("sampling_rate", "n_fft", "hop_length"))
        self._most = settings["chunk_length"] * self._rate
        self._filters = _mel_filters(1 + self._size // 2, settings["feature_size"], self._rate)

    def pieces(self, file: Path | bytes) -> list[Array]:
        """Return a recording in pieces that each fit one spectrogram."""
        return audio.pieces(audio.sound(file, self._rate), self._most)

    def __call__(self, wave: Array) -> Array:
        size, hop, length = self._size, self._hop, self._most // self._hop
        padded = np.pad(np.pad(wave, (0, min(self._most - len(wave), 2 * size))), size // 2, "reflect")
        count = min(length, (len(wave) + size) // hop + 1)  # the other frames are silent
        frames = sliding_window_view(padded, size)[::hop][:count] * np.hanning(size + 1)[:-1].astype(np.float32)
        spectrum = np.fft.rfft(frames)
        # Few calls, as threads wait for each other between them; and in blocks, for which BLAS starts no threads.
        power = np.zeros((count + -count % _FRAMES_A_PRODUCT, spectrum.shape[1]), np.float32)
        np.square(np.abs(spectrum, out=power[:count]), out=power[:count])
        bands = power.reshape(-1, _FRAMES_A_PRODUCT, power.shape[1]) @ self._filters
        heard = np.log10(np.maximum(bands.reshape(len(power), -1)[:count], _SILENCE))
        least = max(float(heard.max()) - 8, math.log10(_SILENCE))
        mel = np.full((1, heard.shape[1], length), (least + 4) / 4, np.float32)
        mel[0, :, :count] = (np.maximum(heard, least).T + 4) / 4
        return mel
