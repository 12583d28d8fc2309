"""What a backend and a kind of GPU can build. docs/support.md says how each fact is known."""

from __future__ import annotations

from pipeline import backends
from pipeline.config.engine import EngineSettings
from pipeline.errors import BadSetting
from pipeline.runtime.manifest import Gpu

_LEAST_CAPABILITY = {"fp32": (0,), "fp16": (0,), "bf16": (8, 0), "int8": (0,), "fp8": (8, 9)}


def refusal(engine: EngineSettings, backend: str, gpu: Gpu | None, version: str | None = None) -> BadSetting | None:
    """Return the fault in asking this of a backend, on a machine with this GPU and this version of it."""
    chosen = backends.named(backend)
    for name, first in chosen.lacks(version).items() if version else ():
        if name == engine.precision or getattr(engine.build, name, None):
            setting, instead = (
                (("precision",), "use fp16") if name == engine.precision else (("build", name), "remove it")
            )
            return BadSetting(
                setting, f"{chosen.title} {version} has no {name}. Install {first} or later, or {instead}."
            )
    for other in backends.every():
        for option in other.own_options:
            if getattr(engine.build, option) and option not in chosen.own_options:
                problem = f"{chosen.title} lacks this option. Remove it, or use `backend: {other.name}`."
                return BadSetting(("build", option), problem)
    targets = {f"compute capability {number} in `build.architectures`": number for number in engine.build.architectures}
    if gpu:
        targets[f"this machine's {gpu.name}"] = gpu.compute_capability
    for target, capability in targets.items():
        able = [name for name, least in _LEAST_CAPABILITY.items() if backends.release(capability) >= least]
        if engine.precision not in able:
            least = ".".join(map(str, _LEAST_CAPABILITY[engine.precision]))
            problem = f"{engine.precision} needs compute capability {least} or later, and {target} can do"
            return BadSetting(("precision",), f"{problem} {', '.join(able)}. Choose one of those.")
    return None
