"""Check a call against what an engine takes, and choose its optimization profile. None of this needs a GPU."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import EngineError, InputError, suggest
from pipeline.runtime.manifest import Array, Arrays, Manifest, Shape, Tensor, related


class Call(NamedTuple):
    """All that a context must be told: each input's shape, and the values of those that set a shape."""

    shapes: tuple[Shape, ...]
    values: tuple[Shape, ...] = ()


class Signature:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.dtypes = {tensor.name: np.dtype(tensor.dtype) for tensor in manifest.inputs}
        self.shape_inputs = tuple(manifest.profiles[0].values)

    def inputs(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return a feed's inputs by name, after checking that it has each, and no other value for a constant."""
        if isinstance(feed, Mapping) and feed.keys() == self.dtypes.keys():
            return feed
        takes = f"Engine '{self._manifest.name}' takes {'; '.join(map(str, self._manifest.inputs))}."
        if not isinstance(feed, Mapping):
            raise InputError(f"Pass a dict of arrays by input name, not a {type(feed).__name__}. {takes}")
        feed, constants = flattened(feed), self._manifest.constants
        for name, value in feed.items():
            if name in constants and not is_same_value(value, constants[name]):
                built = f"Engine '{self._manifest.name}' was built for {name}={constants[name]!r}"
                raise InputError(f"{built}, and this call has {value!r:.80}. Build another engine for that.")
            if name not in self.dtypes and name not in constants:
                raise InputError(f"Unknown input '{name}'. {suggest(name, self.dtypes)} {takes}")
        if missing := [name for name in self.dtypes if name not in feed]:
            raise InputError(f"Missing input: {', '.join(missing)}. {takes}")
        return {name: feed[name] for name in self.dtypes}

    def host_arrays(self, feed: Mapping[str, Any]) -> Arrays:
        """Return the inputs for an upload, which narrows floats as it copies them."""
        return {t.name: self.host_array(t, feed[t.name], narrow=False) for t in self._manifest.inputs}

    def host_array(self, tensor: Tensor, value: Any, narrow: bool = True) -> Array:
        """Return a value as an array of the engine's dtype. Only the source model's own dtype is converted."""
        array = np.asarray(value)
        dtype = self.dtypes[tensor.name]
        if array.dtype == dtype or (not narrow and dtype.kind == "f" and array.dtype.name == tensor.source_dtype):
            return array
        written_in_python = isinstance(value, int | float | list | tuple) and array.dtype.kind == dtype.kind
        if array.dtype.name == tensor.source_dtype or written_in_python:
            converted = array.astype(dtype)
            if dtype.kind == "f" or np.array_equal(converted, array):
                return converted
            raise InputError(f"Input '{tensor.name}' holds values that do not fit the engine's {dtype}.")
        raise wrong_dtype(tensor, array.dtype)

    def call(self, arrays: Mapping[str, Any]) -> Call:
        return Call(
            tuple([arrays[name].shape for name in self.dtypes]),
            tuple([tuple(arrays[name].ravel().tolist()) for name in self.shape_inputs]),
        )

    def call_at(self, profile: int, end: str) -> Call:
        """Return the call at a profile's `min`, `opt` or `max`."""
        bounds = self._manifest.profiles[profile]
        return Call(
            tuple(getattr(bounds.shapes[name], end) for name in self.dtypes),
            tuple(getattr(bounds.values[name], end) for name in self.shape_inputs),
        )

    def profile(self, call: Call) -> int:
        """Return the index of the profile for a call. Exact profiles come first, so they win."""
        self.check_shapes(call.shapes)
        for index, profile in enumerate(self._manifest.profiles):
            bounds = [*(profile.shapes[name] for name in self.dtypes), *map(profile.values.get, self.shape_inputs)]
            if all(b and b.holds(numbers) for b, numbers in zip(bounds, call.shapes + call.values, strict=True)):
                return index
        widest = self._manifest.profiles[-1].values
        problems = [
            f"Input '{name}' sets a shape, and holds {list(values)}; "
            f"the engine takes {list(widest[name].min)} to {list(widest[name].max)}."
            for name, values in zip(self.shape_inputs, call.values, strict=True)
            if not widest[name].holds(values)
        ]
        if not problems:  # the profiles of an engine from elsewhere can leave gaps
            shapes = [list(shape) for shape in call.shapes]
            raise InputError(
                f"No one profile of the engine takes the shapes {shapes}. `trt-pipeline inspect` lists them."
            )
        raise InputError(f"{' '.join(problems)} Widen the input's `values` in params.yaml and rebuild.")

    def check_shapes(self, shapes: tuple[Shape, ...]) -> None:
        dims = self._manifest.dims
        seen: dict[str, tuple[int, str]] = {}
        for tensor, shape in zip(self._manifest.inputs, shapes, strict=True):
            fits = len(shape) == len(tensor.shape) and all(
                size in dims[axis] if isinstance(axis, str) else size == axis
                for axis, size in zip(tensor.shape, shape, strict=True)
            )
            if not fits:
                ranges = "".join(f", {axis} {dims[axis]}" for axis in tensor.shape if isinstance(axis, str))
                raise InputError(f"Input '{tensor.name}' has shape {list(shape)}; the engine takes {tensor}{ranges}.")
            for axis, size in zip(tensor.shape, shape, strict=True):
                if isinstance(axis, str) and seen.setdefault(axis, (size, tensor.name))[0] != size:
                    raise InputError(
                        f"Axis '{axis}' is {seen[axis][0]} in input '{seen[axis][1]}' and {size} in "
                        f"'{tensor.name}'; they must be equal."
                    )
        for axis, needed in related(dims, {axis: size for axis, (size, _) in seen.items()}).items():
            if seen[axis][0] != needed:
                raise InputError(
                    f"Axis '{axis}' is {seen[axis][0]} in input '{seen[axis][1]}'; it must be {dims[axis].equals}, "
                    f"which is {needed}."
                )


def flattened(feed: Mapping[Any, Any]) -> dict[str, Any]:
    """Name the entries of nested dicts by their paths, as in `options.scale`."""
    flat: dict[str, Any] = {}
    for name, value in feed.items():
        if isinstance(value, Mapping) and value:
            flat |= {f"{name}.{inner}": item for inner, item in flattened(value).items()}
        else:
            flat[str(name)] = value
    return flat


def is_same_value(given: object, constant: object) -> bool:
    given, constant = (list(value) if isinstance(value, tuple) else value for value in (given, constant))
    return type(given) is type(constant) and given == constant


def closed(manifest: Manifest) -> EngineError:
    return EngineError(f"Engine '{manifest.name}' is closed. Load it again.")


def wrong_dtype(tensor: Tensor, dtype: object) -> InputError:
    return InputError(f"Input '{tensor.name}' is {dtype}; the engine takes {tensor.dtype}. Convert it first.")
