"""ONNX Runtime's quantizers, in a process of their own: ModelOpt patches them in one that has calibrated."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from onnxruntime import quantization


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def _quantize(path, feed, options):
    if feed is None:
        quantization.quantize_dynamic(path, path, **{"weight_type": quantization.QuantType.QUInt8, **options})
    else:
        quantization.quantize_static(path, path, _Reader(feed), **options)


def quantize(path, feed=None, **options):
    """Replace a file: statically on a feed, and without one dynamically."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_quantize, path.absolute(), feed, options).result()
