"""TFLite files, run by TFLite's own interpreter."""

from __future__ import annotations

import shutil
import warnings
from pathlib import Path

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from pipeline.config.model import ExportSettings, SourceSettings
from pipeline.data.interface import Declared, Interface
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Arrays, Tensor
from pipeline.sources import base, common
from pipeline.sources.tensorflow import exporting
from pipeline.sources.tensorflow.loaded import chosen_signature, in_own_layout
from pipeline.user import code

SUFFIX = ".tflite"
_FILE = f"model{SUFFIX}"


class _Model:
    """An interpreter, with its tensors by their true names: those of the signature where there is one."""

    def __init__(self, path: Path, settings: SourceSettings) -> None:
        self.path = path
        with code.blaming(f"Loading {path}"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.interpreter = tf.lite.Interpreter(str(path), num_threads=1)
        self.inputs = {detail["name"]: detail for detail in self.interpreter.get_input_details()}
        self.outputs = {detail["name"]: detail for detail in self.interpreter.get_output_details()}
        if (signatures := self.interpreter.get_signature_list()) or settings.signature:
            runner = self.interpreter.get_signature_runner(chosen_signature(signatures, settings.signature))
            inputs, self.outputs = runner.get_input_details(), dict(sorted(runner.get_output_details().items()))
            if {detail["name"] for detail in inputs.values()} != set(self.inputs):
                raise BadSetting(
                    ("signature",), "tf2onnx converts a TFLite file's first signature only. Save this one alone."
                )
            self.inputs = dict(sorted(inputs.items()))
        self.outputs = {name: self.outputs[name] for name in common.kept(list(self.outputs), settings.outputs)}

    def run(self, feed: Arrays) -> Arrays:
        for name, detail in self.inputs.items():
            self.interpreter.resize_tensor_input(detail["index"], feed[name].shape)
        self.interpreter.allocate_tensors()
        for name, detail in self.inputs.items():
            self.interpreter.set_tensor(detail["index"], feed[name])
        self.interpreter.invoke()
        return {name: np.asarray(self.interpreter.get_tensor(detail["index"])) for name, detail in self.outputs.items()}


class LiteSource:
    mixes_samples = False
    fallback = Declared("input")

    def __init__(self, path: Path, settings: SourceSettings) -> None:
        if settings.weights:
            raise BadSetting(("weights",), "a TFLite file holds its weights. Remove this.")
        self._model, self._settings = _Model(path, settings), settings
        self.inputs = [
            Declared(name, np.dtype(d["dtype"]).name, tuple(int(n) if n > 0 else None for n in d["shape_signature"]))
            for name, d in self._model.inputs.items()
        ]

    def save(self, folder: Path, interface: Interface, example: Arrays) -> list[Tensor]:
        shutil.copyfile(self._model.path, folder / _FILE)
        return common.described(self._model.run(in_own_layout(example, interface)))

    def restore(self, folder: Path, interface: Interface) -> LiteSnapshot:
        return LiteSnapshot(folder, self._settings, interface)


class LiteSnapshot(base.Snapshot):
    def __init__(self, folder: Path, settings: SourceSettings, interface: Interface) -> None:
        self._model = _Model(folder / _FILE, settings)
        self._interface = interface

    def run(self, feed: Arrays) -> Arrays:
        return self._model.run(in_own_layout(feed, self._interface))

    def weights(self) -> Arrays:
        raise BadSetting(("path",), "a TFLite file offers no weights by name. Use `path: onnx`.")

    def export(self, example: Arrays, settings: ExportSettings) -> tuple[ir.Model, str]:
        inputs = {detail["name"]: name for name, detail in self._model.inputs.items()}
        outputs = {name: detail["name"] for name, detail in self._model.outputs.items()}
        nchw = [old for old, name in inputs.items() if name in self._interface.nhwc]
        return exporting.convert("from_tflite", (str(self._model.path),), nchw, inputs, outputs, settings)
