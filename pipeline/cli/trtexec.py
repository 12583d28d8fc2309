"""Turn trtexec's flags for shapes into settings."""

from __future__ import annotations

import fnmatch
import itertools
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.cli import entries
from pipeline.console import say
from pipeline.data.interface import BATCH, Declared
from pipeline.errors import SettingsError, suggest
from pipeline.runtime.manifest import Bounds, Shape

_ENDS = ("minShapes", "optShapes", "maxShapes")


def shapes(flag: str, text: str | None, names: Iterable[str]) -> dict[str, Shape]:
    """Read `image:1x3x224x224,'mask:0':1x128`. A name may hold `*`."""
    found: dict[str, Shape] = {}
    names = list(names)
    for item in text.split(",") if text else ():
        name, _, sizes = item.strip().rpartition(":")
        name = name.strip("'\"")
        if not name or not re.fullmatch(r"\d+(x\d+)*|scalar", sizes, re.IGNORECASE):
            raise SettingsError(
                f"--{flag}: expected NAME:SIZES, as in {next(iter(names), 'x')}:1x3x224x224, not '{item}'."
            )
        shape = tuple(map(int, re.findall(r"\d+", sizes)))
        matches = [n for n in names if n not in found and fnmatch.fnmatchcase(n, name)] if "*" in name else []
        if name not in names and not matches:
            raise SettingsError(f"--{flag}: the model has no input '{name}'. {suggest(name, names)}")
        found |= dict.fromkeys([name] if name in names else matches, shape)
    return found


def bounds(flags: Mapping[str, str | None], names: Sequence[str]) -> dict[str, Bounds]:
    """Fill in a missing min, opt or max as trtexec does. `shapes` stands for a missing opt."""
    low, opt, high, plain = (shapes(flag, flags.get(flag), names) for flag in (*_ENDS, "shapes"))
    found = {}
    for name in {**low, **opt, **high, **plain}:
        tuned = next(given[name] for given in (opt, plain, high, low) if name in given)
        own = found[name] = Bounds(low.get(name, tuned), tuned, high.get(name, tuned))
        if not len(own.min) == len(tuned) == len(own.max) or not own.holds(tuned):
            raise SettingsError(f"The shapes of '{name}' need the same number of axes, with min <= opt <= max on each.")
        if name in plain and (len(plain[name]) != len(tuned) or not own.holds(plain[name])):
            raise SettingsError(f"--shapes puts '{name}' outside --minShapes and --maxShapes. Change one of them.")
    return found


def model_settings(inputs: Sequence[Declared], given: Mapping[str, Bounds]) -> dict[str, Any]:
    """Return `inputs` and `dims`. Axes share a name only where the model and the flags both allow it."""
    stated: dict[str, Any] = {}
    dims: dict[str, dict[str, int]] = {}
    for tensor, named in zip(inputs, entries.named_shapes(inputs), strict=True):
        if not (own := given.get(tensor.name)):
            continue
        if _gives_values(tensor, own):
            stated[tensor.name] = {"values": {"min": own.min, "opt": own.opt, "max": own.max}}
            continue
        shape = [f"axis{len(stated)}_{n}" for n in range(len(own.opt))] if tensor.shape is None else list(named)
        if (
            shape
            and len(shape) == len(own.opt)
            and (size := shape[0]) == _fixed_batch(inputs)
            and not size == own.min[0] == own.max[0]
        ):
            shape[0], own = BATCH, replace(own, min=(min(int(size), own.min[0]), *own.min[1:]))
        fits = len(shape) == len(own.opt) and all(
            isinstance(axis, str) or axis == low == high
            for axis, low, high in zip(shape, own.min, own.max, strict=True)
        )
        if 0 in own.max or 0 in own.min[:1]:
            raise SettingsError(
                f"'{tensor.name}': a size of 0 is allowed in --minShapes and --optShapes, but not on axis 0."
            )
        if not fits:
            takes = "x".join(map(str, named)) or "scalar"
            raise SettingsError(
                f"The model's '{tensor.name}' is {takes}. Only its batch and its named axes can be set."
            )
        for position, axis in enumerate(shape):
            if isinstance(axis, str):
                sizes = {end: getattr(own, end)[position] for end in ("min", "opt", "max")}
                if dims.setdefault(axis, sizes) != sizes:
                    shape[position] = apart = f"axis{len(stated)}_{position}"
                    dims[apart] = sizes
        stated[tensor.name] = {"shape": shape}
    for shape in (entry["shape"] for entry in stated.values() if BATCH not in entry.get("shape", [BATCH])):
        # A recurrent state has the batch on a later axis, which the file may not name.
        alike = [a for a in shape if str(a).startswith("axis") and dims[a] == dims.get(BATCH)]
        if len(alike) == 1:
            shape[shape.index(alike[0])] = BATCH
    used = {axis for entry in stated.values() for axis in entry.get("shape", ())}
    return {"inputs": stated, "dims": {axis: sizes for axis, sizes in dims.items() if axis in used}}


def _fixed_batch(inputs: Sequence[Declared]) -> int | None:
    """Return the size of axis 0, if the file fixes the same one for all inputs."""
    sizes = {tensor.shape[0] for tensor in inputs if tensor.shape and len(tensor.shape) > 1}
    return size if len(sizes) == 1 and isinstance(size := sizes.pop(), int) else None


def _gives_values(tensor: Declared, own: Bounds) -> bool:
    """For a short integer input that sets a shape, trtexec's flags hold its values."""
    count = (len(own.opt),)
    fixed = tensor.shape == count or (tensor.shape == () and count == (1,))
    return tensor.dtype in ("int32", "int64") and fixed and not own.min == own.max == tensor.shape


def open_axes(inputs: Sequence[Declared], given: Mapping[str, Bounds]) -> str | None:
    """Return a `--shapes` to fill in, where the flags leave an axis other than the batch open."""
    named = dict(zip((tensor.name for tensor in inputs), entries.named_shapes(inputs), strict=True))
    known = {BATCH, *(axis for name in given for axis in named[name])}
    if all(isinstance(axis, int) or axis in known for shape in named.values() for axis in shape):
        return None
    dynamic = {name: shape for name, shape in named.items() if not all(isinstance(axis, int) for axis in shape)}
    sizes = {name: "x".join(str(a).upper() for a in shape) for name, shape in dynamic.items()}
    return "--shapes=" + ",".join(f"{name}:{text}" for name, text in sizes.items())


def settings_of(inputs: Sequence[Declared], options: Namespace) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the model's `inputs` and `dims`, and the engine's `build.profiles`."""
    names = [tensor.name for tensor in inputs]
    flags = [own for _, own in sorted((options.profiles or {0: {}}).items())]
    each = [bounds({**own, "shapes": options.shapes if len(flags) == 1 else None}, names) for own in flags]
    if any(own.keys() != each[0].keys() for own in each):
        raise SettingsError("Every --profile must give shapes for the same inputs.")
    given = {name: _spanning([own[name] for own in each]) for name in each[0]}
    if not options.data and (example := open_axes(inputs, given)):
        raise SettingsError(
            f"The model has dynamic axes. Give their sizes, as in {example}; a range, with --minShapes, --optShapes "
            "and --maxShapes; or samples, with --data."
        )
    settings = model_settings(inputs, given)
    if options.max_batch and any(BATCH in shape for shape in entries.named_shapes(inputs)):
        settings["dims"].setdefault(BATCH, {"min": 1, "opt": options.max_batch, "max": options.max_batch})
    for axis, sizes in settings["dims"].items():
        if options.shapeStep and axis != BATCH:
            sizes["step"] = options.shapeStep
    ranged = any(sizes["min"] != sizes["max"] for sizes in settings["dims"].values())
    settings["dims"] |= (sums := _cache_sums(settings["dims"]))
    if len(each) > 1:
        profiles = (_dims_of(own, settings["inputs"]) for own in each)
        return settings, [{axis: sizes for axis, sizes in own.items() if axis not in sums} for own in profiles]
    ranged |= any(own.min != own.max for own in given.values())
    open_shapes = (tensor.shape for tensor in inputs if tensor.name not in given)
    ranged |= any(shape is None or not all(isinstance(axis, int) for axis in shape) for shape in open_shapes)
    # One profile, as trtexec makes: other programs use profile 0 for every shape.
    return settings, [{}] if ranged else []


def _cache_sums(dims: Mapping[str, Mapping[str, int]]) -> dict[str, str]:
    """Find the axes that are, at the min, opt and max, a KV cache's length plus that of the new tokens."""
    sizes = {axis: np.array([own[end] for end in ("min", "opt", "max")]) for axis, own in dims.items() if axis != BATCH}
    caches = [axis for axis in sizes if np.ptp(sizes[axis]) and (not sizes[axis][0] or "past" in axis.lower())]
    found: dict[str, str] = {}
    for total, past in itertools.product(sizes, caches):
        new = sizes[total] - sizes[past]
        named = (axis for axis in sizes if axis not in (total, past, *found) and np.array_equal(sizes[axis], new))
        term = next(named, None) or (not np.ptp(new) and str(new[0]))
        if term and new.min() > 0 and not {total, past} & found.keys():
            found[total] = f"{past} + {term}"
            say(f"The axis '{total}' is taken to be {found[total]}, as it is in the shapes given.")
    return found


def _spanning(each: Sequence[Bounds]) -> Bounds:
    low, high = (zip(*(getattr(own, end) for own in each), strict=False) for end in ("min", "max"))
    return Bounds(tuple(map(min, low)), each[0].opt, tuple(map(max, high)))


def _dims_of(given: Mapping[str, Bounds], stated: Mapping[str, Any]) -> dict[str, Any]:
    return {
        axis: {end: getattr(own, end)[position] for end in ("min", "opt", "max")}
        for name, own in given.items()
        for position, axis in enumerate(stated[name].get("shape", ()))
        if isinstance(axis, str)
    }
