"""Read recordings, and cut long ones into pieces."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pipeline.errors import PipelineError, require
from pipeline.runtime.manifest import Array

_BLOCK = 2**22  # frames that are read at once
_FRAMES_A_PIECE, _FRAMES_A_PAUSE = 1500, 15  # 0.3 s of Whisper's 30


@contextlib.contextmanager
def _opened(file: Path | bytes) -> Iterator[Any]:
    soundfile = require("soundfile", extra="speech")
    try:
        with soundfile.SoundFile(io.BytesIO(file) if isinstance(file, bytes) else file) as stored:
            yield stored
    except soundfile.SoundFileError as error:
        name = "It" if isinstance(file, bytes) else file
        raise PipelineError(f"{name} cannot be read as audio ({error}). Replace or remove it.") from None


def seconds(file: Path | bytes) -> float:
    with _opened(file) as stored:
        return float(stored.frames / stored.samplerate)


def sound(file: Path | bytes, rate: int) -> Array:
    """Return a recording as one channel, at a sampling rate."""
    with _opened(file) as stored:
        stream, blocks = require("soxr", extra="speech").ResampleStream(stored.samplerate, rate, 1), []
        while True:
            block = stored.read(_BLOCK, dtype="float32", always_2d=True)
            block = block.mean(axis=1) if stored.channels > 1 else block[:, 0]
            blocks.append(
                block if stored.samplerate == rate else stream.resample_chunk(block, last=len(block) < _BLOCK)
            )
            if len(block) < _BLOCK:
                return np.concatenate(blocks) if len(blocks) > 1 else blocks[0]


def pieces(wave: Array, most: int) -> list[Array]:
    """Cut at the quietest moment of each piece's second half, so that no word is cut, and leave no short end."""
    found, frame = [], max(1, most // _FRAMES_A_PIECE)
    while len(wave) > most:
        part = wave[most // 2 : min(most, len(wave) - most // 6)]
        power = np.square(part[: len(part) // frame * frame]).reshape(-1, frame).sum(axis=1)
        quietest = int(sliding_window_view(power, _FRAMES_A_PAUSE).sum(axis=1).argmin())
        cut = most // 2 + (quietest + _FRAMES_A_PAUSE // 2) * frame
        found.append(wave[:cut])
        wave = wave[cut:]
    return [*found, wave]
