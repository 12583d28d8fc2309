"""Load a Keras file. Keras 2 runs whatever the file's configuration names, so that is read first."""

from __future__ import annotations

import importlib.util
import json
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from pipeline.config.model import SourceSettings
from pipeline.errors import TRUST_CODE, BadSetting, summary
from pipeline.user import code

SUFFIXES = (".keras", ".h5", ".hdf5")
_KERAS_MODULES = ("keras", "tf_keras")
_LOADS_CODE = ("Lambda", "TFSMLayer", "TorchModuleWrapper")


def load(path: Path, settings: SourceSettings) -> Any:
    custom = {text.rpartition(":")[2]: code.load(text) for text in settings.custom_objects}
    with code.blaming(f"Reading {path}", "Is it a whole Keras model, and not only its weights?"):
        parts = [] if settings.trust_code else list(_parts(_configuration(path)))
    if any(part.get("class_name") == "__lambda__" or "lambda" in _function_types(part) for part in parts):
        raise _refusal(path, "a Python lambda")
    options = {"custom_objects": custom, "compile": False, "safe_mode": not settings.trust_code}
    try:
        return keras.models.load_model(path, **options)
    except Exception as error:
        reason = summary(error, 2)[:400]
    if not importlib.util.find_spec("tf_keras"):
        raise BadSetting(
            ("source",),
            f"Keras cannot load {path}: {reason}\nList custom layers as `custom_objects: [file.py:Class]`. "
            "For a Keras 2 file that Keras 3 refuses, `pip install tf-keras`, which is then used.",
        )
    if found := next(filter(None, (_code_in(part, custom) for part in parts)), None):
        raise _refusal(path, found)
    with code.blaming(f"Loading {path} with Keras 2", f"Keras 3 failed too, with {reason}"):
        return importlib.import_module("tf_keras").models.load_model(path, **options)


def _configuration(path: Path) -> Any:
    if path.is_dir():
        return json.loads((path / "config.json").read_bytes())
    if not h5py.is_hdf5(path):
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json"))
    if zipfile.is_zipfile(path):
        raise ValueError("it is both an HDF5 file and an archive")
    with h5py.File(path, "r") as file:
        return json.loads(file.attrs["model_config"])


def _parts(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _parts(item)


def _function_types(part: dict[str, Any]) -> list[object]:
    return [part.get(key) for key in ("function_type", "output_shape_type", "mask_type")]


def _code_in(part: dict[str, Any], custom: Collection[str]) -> str | None:
    """Describe what Keras 2 would import or call, other than its own layers and the user's listed objects."""
    kind, config, module = str(part.get("class_name")).rpartition(">")[2], part.get("config"), part.get("module")
    function = config.get("function") if isinstance(config, dict) else None
    named = {kind, str(config), str(part.get("registered_name")).rpartition(">")[2]}
    if kind in _LOADS_CODE and not (isinstance(function, str) and function in custom):
        return f"a {kind} layer"
    if kind in ("TFOpLambda", "SlicingOpLambda") and not _is_an_operator(str(function)):
        return f"a call of tf.{function}"
    if "class_name" in part and module and str(module).partition(".")[0] not in _KERAS_MODULES:
        is_by_name = module == "builtins" and kind == "function"  # which Keras looks up among its own
        return None if is_by_name or not named.isdisjoint(custom) else f"an object from the module {module}"
    return None


def _is_an_operator(name: str) -> bool:
    """Keras records only the functions of TensorFlow that dispatch on the types of their tensors."""
    from tensorflow.python.util import dispatch, tf_export

    return hasattr(tf_export.get_symbol_from_name(name), dispatch.FALLBACK_DISPATCH_ATTR)


def _refusal(path: Path, found: str) -> BadSetting:
    return BadSetting(("source",), f"{path} holds {found}, and loading that could run code. {TRUST_CODE}")
