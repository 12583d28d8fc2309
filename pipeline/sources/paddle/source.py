"""Save and run a PaddlePaddle model. Its snapshot is an inference model, and Paddle Inference gives the reference."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import paddle
from paddle import inference

from pipeline.config import locations
from pipeline.config.model import ExportSettings, SourceSettings
from pipeline.data.interface import Declared, Interface
from pipeline.errors import BadSetting, require
from pipeline.files import copy_file, read_json, refuse_lfs_pointer, write_json
from pipeline.graph import canonical
from pipeline.runtime.manifest import Arrays, Tensor
from pipeline.sources import base, common
from pipeline.sources.onnx.source import declared
from pipeline.sources.paddle import PARAMETERS, exporting, program_of
from pipeline.user import code

_FOLDER = "inference_model"
_OUTPUTS = "outputs.json"  # the place of each kept output among the program's


@contextlib.contextmanager
def reproducible(own_process: bool) -> Iterator[None]:
    if own_process:
        paddle.set_device("cpu")
    with paddle.utils.unique_name.guard():
        yield


def load(settings: SourceSettings) -> base.Source:
    require("paddle2onnx", extra="paddle")
    if locations.function(settings.source):
        return adopt(code.call(settings.source, settings.args), settings)
    path = common.model_path(settings)
    if (hub := locations.hub_model(settings.source)) and hub.file:
        common.hub_file(settings, Path(hub.file).with_suffix(PARAMETERS).as_posix())
    if not (program := program_of(path)):
        raise BadSetting(
            ("source",),
            f"{path} is no inference model, which is a .json or .pdmodel file with a {PARAMETERS} file of the same "
            "name. Write one with paddle.jit.save, or point `source` at a function that returns the layer.",
        )
    return InferenceModel(program, settings)


def adopt(model: object, settings: SourceSettings) -> base.Source:
    if not isinstance(model, paddle.nn.Layer):
        raise BadSetting(("source",), f"it returned a {type(model).__name__}. Return a paddle.nn.Layer.")
    return Layer(copy.deepcopy(model), settings)


def restore(settings: SourceSettings, folder: Path, interface: Interface) -> PaddleSnapshot:
    return PaddleSnapshot(folder, interface)


class InferenceModel:
    fallback, mixes_samples = Declared("input"), False

    def __init__(self, program: Path, settings: SourceSettings) -> None:
        self._files = [file for file in (program, program.with_suffix(PARAMETERS)) if file.is_file()]
        for file in self._files:
            refuse_lfs_pointer(file)
        graph = exporting.convert(program).graph
        self.inputs = [declared(value) for value in graph.inputs if not value.is_initializer()]
        self._outputs, self._keep = [str(value.name) for value in graph.outputs], settings.outputs

    def save(self, folder: Path, interface: Interface, example: Arrays) -> list[Tensor]:
        for file in self._files:
            copy_file(file, folder / _FOLDER / f"model{file.suffix}")
        names = [tensor.name for tensor in interface.inputs]
        # Paddle's own names say nothing, so `outputs` may give new ones, in order.
        renames = len(set(self._keep)) == len(self._outputs) and not set(self._keep) & set(self._outputs)
        places = {name: place for place, name in enumerate(self._keep if renames else self._outputs)}
        write_json(folder / _OUTPUTS, list(common.named_outputs(places, np.isscalar, self._keep, names).items()))
        return common.described(self.restore(folder, interface).run(example))

    def restore(self, folder: Path, interface: Interface) -> PaddleSnapshot:
        return PaddleSnapshot(folder, interface)


class Layer:
    inputs, mixes_samples = None, False

    def __init__(self, layer: Any, settings: SourceSettings) -> None:
        layer.eval()
        self._layer, self._keep = layer, settings.outputs
        self._takes = list(inspect.signature(layer.forward).parameters)
        self.fallback = Declared(next(iter(self._takes), "input"), "float32")

    def save(self, folder: Path, interface: Interface, example: Arrays) -> list[Tensor]:
        names = [tensor.name for tensor in interface.inputs]
        if len(names) > 1 and set(names) != set(self._takes[: len(names)]):
            problem = f"the data holds {', '.join(names)}, and forward takes ({', '.join(self._takes)})."
            raise BadSetting(("inputs",), f"{problem} Name the arrays after its first parameters.")
        inputs = sorted(interface.inputs, key=lambda t: self._takes.index(t.name) if len(names) > 1 else 0)
        with paddle.no_grad():
            result = self._layer(*(paddle.to_tensor(example[tensor.name]) for tensor in inputs))
        places = [id(value) for value in paddle.utils.flatten(result) if paddle.is_tensor(value)]
        kept = common.named_outputs(result, paddle.is_tensor, self._keep, names)
        specs = [
            paddle.static.InputSpec([axis if isinstance(axis, int) else None for axis in t.shape], t.dtype, t.name)
            for t in inputs
        ]
        paddle.jit.save(self._layer, str(folder / _FOLDER / "model"), specs)
        write_json(folder / _OUTPUTS, [(name, places.index(id(tensor))) for name, tensor in kept.items()])
        return common.described(self.restore(folder, interface).run(example))

    def restore(self, folder: Path, interface: Interface) -> PaddleSnapshot:
        return PaddleSnapshot(folder, interface)


class PaddleSnapshot(base.Snapshot):
    def __init__(self, folder: Path, interface: Interface) -> None:
        (self._program,) = (file for file in (folder / _FOLDER).glob("model.*") if file.suffix in (".json", ".pdmodel"))
        self._places: dict[str, int] = dict(read_json(folder / _OUTPUTS))

    @functools.cached_property
    def _predictor(self) -> Any:
        """It runs the program as written, with no fusions."""
        config = inference.Config(str(self._program), str(self._program.with_suffix(PARAMETERS)))
        config.disable_gpu()
        config.disable_glog_info()
        config.disable_mkldnn()
        config.switch_ir_optim(False)
        return inference.create_predictor(config)

    def run(self, feed: Arrays) -> Arrays:
        predictor = self._predictor
        for name in predictor.get_input_names():
            predictor.get_input_handle(name).copy_from_cpu(np.array(feed[name], order="C"))
        predictor.run()
        names = predictor.get_output_names()
        return {name: predictor.get_output_handle(names[place]).copy_to_cpu() for name, place in self._places.items()}

    def weights(self) -> Arrays:
        stored = paddle.jit.load(str(self._program.with_suffix("")))
        return {parameter.name: parameter.numpy() for parameter in stored.parameters()}

    def export(self, example: Arrays, settings: ExportSettings) -> tuple[ir.Model, str]:
        model = exporting.convert(self._program, settings.opset or exporting.DEFAULT_OPSET)
        outputs = {name: str(model.graph.outputs[place].name) for name, place in self._places.items()}
        canonical.rename_ends(model, {str(value.name): str(value.name) for value in model.graph.inputs}, outputs)
        return model, "paddle2onnx"
