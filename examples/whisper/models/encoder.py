"""The encoder half of Whisper-tiny."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from transformers import WhisperFeatureExtractor, WhisperModel

NAME = "openai/whisper-tiny"
REVISION = "169d4a4341b33bc18d8881c4b69c2e104e1cc0af"
RATE = 16_000


def build() -> Any:
    return WhisperModel.from_pretrained(NAME, revision=REVISION).encoder


def samples() -> Iterator[dict[str, Any]]:
    """Yield spectrograms of synthetic hums with the pitch and rhythm of speech. Put your own recordings here."""
    time = np.arange(10 * RATE) / RATE
    sounds = []
    for pitch in (110, 150, 200, 260):
        phase = 2 * np.pi * pitch * (time + 0.01 * np.sin(5 * time))
        voice = np.sum([np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20)], axis=0)
        sounds.append(0.1 * voice * np.sin(4 * np.pi * time) ** 2)
    extractor = WhisperFeatureExtractor.from_pretrained(NAME, revision=REVISION)
    yield {"input_features": extractor(sounds, sampling_rate=RATE, return_tensors="np").input_features}
