"""Load Keras models, SavedModels and functions."""

from __future__ import annotations

import inspect
from typing import Any

import tensorflow as tf

from pipeline.config import locations
from pipeline.config.model import SourceSettings
from pipeline.errors import BadSetting
from pipeline.sources import common
from pipeline.sources.tensorflow import graphs, keras_file
from pipeline.sources.tensorflow.loaded import LoadedGraph, chosen_signature, declared, refuse_state
from pipeline.user import code


def load(settings: SourceSettings) -> LoadedGraph:
    if locations.function(settings.source):
        return _from_object(code.call(settings.source, settings.args), settings)
    path = common.model_path(settings)
    if path.suffix in keras_file.SUFFIXES:
        return _from_object(keras_file.load(path, settings), settings)
    folder = path.parent if path.name == "saved_model.pb" else path
    if (folder / "saved_model.pb").is_file():
        with code.blaming(f"Loading {folder}"):
            stored = tf.saved_model.load(str(folder))
        return _from_object(stored, settings)
    if path.suffix in (".pb", ".meta"):
        return graphs.load(path, settings)
    raise BadSetting(
        ("source",),
        f"{path} is no SavedModel folder, nor a .keras, .h5, .tflite, frozen .pb or TF1 .meta file. "
        "For weights alone, point `source` at a function that builds the model and add `weights`.",
    )


def adopt(model: Any, settings: SourceSettings) -> LoadedGraph:
    if settings.weights:
        raise BadSetting(("weights",), "these would be loaded into your own model. Call model.load_weights() first.")
    return _from_object(model, settings)


def _from_object(model: Any, settings: SourceSettings) -> LoadedGraph:
    is_keras = hasattr(model, "load_weights")
    if settings.weights:
        if not is_keras:
            raise BadSetting(("weights",), "only Keras models and TF1 graphs load weights. Restore them in `source`.")
        with code.blaming(f"Loading {settings.weights}", "The model must be built, with the layers that were saved."):
            model.load_weights(settings.weights)
    if hasattr(model, "signatures") and not is_keras:
        function = model.signatures[chosen_signature(model.signatures, settings.signature)]
        inputs = [declared(name, spec) for name, spec in sorted(function.structured_input_signature[1].items())]
        return LoadedGraph(lambda feed: dict(sorted(function(**feed).items())), inputs, lambda: model)
    if settings.signature:
        raise BadSetting(("signature",), "only a SavedModel or a TFLite file has signatures. Remove this.")
    if is_keras:
        return _from_keras(model)
    if not callable(model):
        raise BadSetting(("source",), f"it returned a {type(model).__name__}. Return a Keras model or a tf.function.")
    return _from_callable(model)


def _from_keras(model: Any) -> LoadedGraph:
    refuse_state([layer.name for layer in getattr(model, "layers", ()) if getattr(layer, "stateful", False)])

    def variables() -> list[Any]:
        return [v if isinstance(v, tf.Variable) else v.value for v in model.variables]

    if not getattr(model, "inputs", None):  # a subclassed model
        return LoadedGraph(
            lambda feed: model(feed if len(feed) > 1 else next(iter(feed.values())), training=False), None, variables
        )
    structure = (
        getattr(model, "input", model.inputs[0]) if model.__class__.__name__ != "Sequential" else model.inputs[0]
    )
    layers = [tensor._keras_history[0].name for tensor in tf.nest.flatten(structure)]
    names = sorted(structure) if isinstance(structure, dict) else layers
    inputs = [declared(name, tensor) for name, tensor in zip(names, tf.nest.flatten(structure), strict=True)]

    def call(feed: dict[str, Any]) -> Any:
        result = model(tf.nest.pack_sequence_as(structure, [feed[name] for name in names]), training=False)
        outputs = tf.nest.flatten(result)
        named = list(getattr(model, "output_names", None) or [model.layers[-1].name])
        if isinstance(result, dict) or len(set(named)) != len(outputs):
            return result
        return dict(zip(named, outputs, strict=True))

    return LoadedGraph(call, inputs, variables)


def _from_callable(function: Any) -> LoadedGraph:
    target = function if not isinstance(function, tf.Module) else function.__call__
    names = list(inspect.signature(getattr(target, "python_function", target)).parameters)
    specs = getattr(target, "input_signature", None)
    inputs = specs and [declared(spec.name or name, spec) for name, spec in zip(names, specs, strict=False)]

    def call(feed: dict[str, Any]) -> Any:
        return function(*feed.values()) if inputs or len(feed) == 1 else function(**feed)

    return LoadedGraph(call, inputs or None, list)
