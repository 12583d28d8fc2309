"""Turn the flags of trtexec and onnx2trt into settings."""

from __future__ import annotations

import fnmatch
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.cli import entries
from pipeline.console import warn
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
    """As in trtexec, an input has all three of min, opt and max; or `optShapes` or `shapes` alone fixes its shape."""
    low, opt, high, plain = (shapes(flag, flags[flag], names) for flag in (*_ENDS, "shapes"))
    found = {}
    for name in {**low, **opt, **high, **plain}:
        tuned = opt.get(name, plain.get(name))
        if tuned is None or (name in low) != (name in high):
            raise SettingsError(
                f"Give '{name}' in all of --minShapes, --optShapes and --maxShapes, or in --shapes alone."
            )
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
        fits = len(shape) == len(own.opt) and all(
            isinstance(axis, str) or axis == low == high
            for axis, low, high in zip(shape, own.min, own.max, strict=True)
        )
        if 0 in own.min:
            raise SettingsError(f"An empty '{tensor.name}' cannot be checked, so sizes start at 1. Raise its 0.")
        if not fits:
            takes = "x".join(map(str, named)) or "scalar"
            raise SettingsError(f"The model's '{tensor.name}' is {takes}. Only its named axes can be set.")
        for position, axis in enumerate(shape):
            if isinstance(axis, str):
                sizes = {end: getattr(own, end)[position] for end in ("min", "opt", "max")}
                if dims.setdefault(axis, sizes) != sizes:
                    shape[position] = apart = f"axis{len(stated)}_{position}"
                    dims[apart] = sizes
        stated[tensor.name] = {"shape": shape}
    return {"inputs": stated, "dims": dims}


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


def workspace(pools: str) -> int | None:
    """Read `workspace:4096` or `workspace:4G`. With no unit it is MiB."""
    size = None
    for pool in pools.split(","):
        if not (found := re.fullmatch(r"(\w+):(\d+(?:\.\d+)?)(?:([KMG])(?:i?B)?|(B))?", pool.strip(), re.IGNORECASE)):
            raise SettingsError(f"--memPoolSize: expected workspace:SIZE, such as workspace:4096 or 4G, not '{pool}'.")
        if found[1] == "workspace":
            size = int(float(found[2]) * 1024 ** "BKMG".index((found[3] or found[4] or "M").upper()))
        else:
            warn(f"--memPoolSize: only the workspace is set, and {found[1]} keeps TensorRT's default.")
    return size


def settings_of(inputs: Sequence[Declared], options: Namespace) -> dict[str, Any]:
    """Return the settings of the model and of the engine, as params.yaml would have them."""
    given = bounds(vars(options), [tensor.name for tensor in inputs])
    if not options.data and (example := open_axes(inputs, given)):
        raise SettingsError(
            f"The model has dynamic axes. Give their sizes, as in {example}; a range, with --minShapes, --optShapes "
            "and --maxShapes; or samples, with --data."
        )
    settings = model_settings(inputs, given)
    if options.max_batch and any(BATCH in shape for shape in entries.named_shapes(inputs)):
        settings["dims"].setdefault(BATCH, {"min": 1, "opt": options.max_batch, "max": options.max_batch})
    ranged = any(own.min != own.max for own in given.values()) or any(
        not isinstance(axis, int) for tensor in inputs if tensor.name not in given for axis in tensor.shape or ()
    )
    ranged = ranged or any(tensor.shape is None and tensor.name not in given for tensor in inputs)
    pools = options.memPoolSize or (options.workspace and f"workspace:{options.workspace}")
    build = {
        "workspace": workspace(pools) if pools else options.workspace_bytes,
        "optimization_level": options.builderOptimizationLevel,
        "aux_streams": options.maxAuxStreams,
        "tf32": not options.noTF32,
        # One profile, as trtexec makes: other programs use profile 0 for every shape.
        "profiles": [{}] if ranged else [],
    }
    engine = {"precision": _precision(options), "backend": options.backend, "build": build}
    return settings | engine | ({} if options.maxError is None else {"validate": {"max_error": options.maxError}})


def _precision(options: Namespace) -> str:
    """`--int8 --fp16` is trtexec's usual way to ask for int8."""
    for pair in (("int8", "fp8"), ("fp16", "bf16")):
        chosen = [name for name in pair if getattr(options, name)]
        if len(chosen) > 1:
            raise SettingsError(f"An engine has one precision. Choose --{pair[0]} or --{pair[1]}.")
        if chosen:
            return chosen[0]
    if options.best:
        warn("--best gives fp16 here. For int8, give --int8 and --data.")
    return "fp16" if options.bits == 16 or options.best else "fp32"
