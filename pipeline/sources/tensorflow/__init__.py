"""TensorFlow models: Keras, SavedModel, a function, a frozen graph, a TF1 checkpoint, or TFLite."""

from __future__ import annotations

import contextlib
from pathlib import Path

import tensorflow as tf

from pipeline.config.model import SourceSettings
from pipeline.data.interface import Interface
from pipeline.sources import base
from pipeline.sources.tensorflow import lite, loading, saved


def _set_up() -> None:
    """Stay on the CPU, with one thread: trained weights and references depend on the thread count."""
    with contextlib.suppress(RuntimeError):  # TensorFlow is already running
        tf.config.set_visible_devices([], "GPU")
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.get_logger().setLevel("ERROR")
    base.seed()
    tf.random.set_seed(0)


def load(settings: SourceSettings) -> base.Source:
    _set_up()
    if settings.source.endswith(lite.SUFFIX):
        return lite.Source(base.model_path(settings), settings)
    return saved.Source(loading.load(settings), settings)


def restore(settings: SourceSettings, folder: Path, interface: Interface) -> base.Snapshot:
    _set_up()
    if settings.source.endswith(lite.SUFFIX):
        return lite.Snapshot(folder, settings, interface)
    return saved.Snapshot(folder, interface)
