"""Run a SavedModel, in this process or as a script in another interpreter. So it imports nothing of ours."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np

_LENGTH_BYTES = 8


def load(folder: str, device: int) -> Callable[[Sequence[Any]], list[Any]]:
    """Return a function from the inputs to the outputs, both in the manifest's order."""
    # Otherwise TensorFlow runs a segment itself when its engine fails, and says so only in its log.
    os.environ["TF_TRT_ALLOW_ENGINE_NATIVE_SEGMENT_EXECUTION"] = "False"
    import tensorflow as tf

    if device >= len(tf.config.list_physical_devices("GPU")):
        raise RuntimeError(f"it sees no GPU {device}, so no TensorRT would run. Check its CUDA libraries.")
    with tf.device(place := f"/GPU:{device}"):
        model = tf.saved_model.load(folder)

    def run(arrays: Sequence[Any]) -> list[Any]:
        with tf.device(place):
            results = model.signatures["serving_default"](
                **{f"input_{n}": tf.constant(a) for n, a in enumerate(arrays)}
            )
        return [np.asarray(results[f"output_{number}"]) for number in range(len(results))]

    return run


def send(pipe: IO[bytes], arrays: Sequence[Any], error: str = "") -> None:
    buffer = io.BytesIO()
    for array in (np.array(error), *arrays):  # not as an .npz, whose archive costs more than a small model's call
        np.save(buffer, array)
    pipe.write(buffer.tell().to_bytes(_LENGTH_BYTES, "little") + buffer.getvalue())
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[list[Any], str]:
    """Return the arrays and the error of one message."""
    length = int.from_bytes(pipe.read(_LENGTH_BYTES), "little")
    if not length or len(content := pipe.read(length)) < length:
        raise EOFError
    buffer, arrays = io.BytesIO(content), []
    while buffer.tell() < length:
        arrays.append(np.load(buffer, allow_pickle=False))
    return arrays[1:], str(arrays[0])


def _serve(folder: str, device: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever TensorFlow prints stays out of the answers
    try:
        run = load(folder, int(device))
    except Exception as error:
        send(answers, [], str(error))
        return
    send(answers, [])
    while True:
        try:
            arrays = receive(sys.stdin.buffer)[0]
        except EOFError:
            return
        try:
            send(answers, run(arrays))
        except Exception as error:
            send(answers, [], f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    _serve(*sys.argv[1:])
