"""Load and restore TensorFlow models."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from pipeline.config.model import SourceSettings
from pipeline.data.interface import Interface
from pipeline.sources import base, common
from pipeline.sources.tensorflow import lite, loading, saved


@contextlib.contextmanager
def reproducible(own_process: bool) -> Iterator[None]:
    """Stay on the CPU, with one thread: trained weights and references depend on the thread count."""
    if own_process:
        with contextlib.suppress(RuntimeError):  # TensorFlow is already running
            tf.config.set_visible_devices([], "GPU")
            tf.config.threading.set_intra_op_parallelism_threads(1)
            tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.get_logger().setLevel("ERROR")
    yield


def adopt(model: object, settings: SourceSettings) -> base.Source:
    return saved.SavedModelSource(loading.adopt(model, settings), settings)


def load(settings: SourceSettings) -> base.Source:
    if settings.source.endswith(lite.SUFFIX):
        return lite.LiteSource(common.model_path(settings), settings)
    return saved.SavedModelSource(loading.load(settings), settings)


def restore(settings: SourceSettings, folder: Path, interface: Interface) -> base.Snapshot:
    if settings.source.endswith(lite.SUFFIX):
        return lite.LiteSnapshot(folder, settings, interface)
    return saved.SavedModelSnapshot(folder, interface)
