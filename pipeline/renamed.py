"""The one table of modules and classes that a release offered under other names. The old names stay importable."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An old module: its new name, and the old and new names of what it holds. Both are within this package.
RENAMED: dict[str, tuple[str, dict[str, str]]] = {
    "checks.judge": ("checks.comparator", {"Judge": "Comparator"}),
    "config.params": ("plan.params", {}),
    "data.survey": ("data.infer_signature", {}),
    "fleet.board": ("fleet.progress", {"Board": "ProgressTable"}),
    "fleet.lifeline": ("fleet.watchdog", {}),
    "fleet.parcels": ("fleet.file_bundle", {"Parcel": "FileBundle"}),
    "fleet.records": ("fleet.dvc_state", {"Records": "DvcState"}),
    "fleet.shipping": ("fleet.transfer", {"Shipping": "Transfer"}),
    "fleet.worker": ("fleet.worker", {"Order": "JobRequest"}),
    "graph.bulk": ("graph.large_initializers", {}),
    "graph.doubts": ("graph.known_issues", {}),
    "graph.widening": ("graph.upcast", {"widen": "upcast"}),
    "paths.exact": ("paths.onnx.static_shapes", {}),
    "paths.recipe": ("paths.build_spec", {"Recipe": "BuildSpec"}),
    "paths.tf_trt_converter": ("paths.tf_trt.converter", {}),
    "paths.trial": ("paths.onnx.trial", {}),
    "paths.tuning": ("paths.onnx.tuning", {}),
    "plan.guard": ("plan.preconditions", {}),
    "plan.host": ("plan.host", {"Elsewhere": "RemoteHost"}),
    "plan.needs": ("plan.dependencies", {"Needs": "Dependencies"}),
    "precision.arithmetic": ("precision.flops", {}),
    "precision.culprit": ("precision.layer_bisect", {"Culprit": "BisectResult"}),
    "precision.folding": ("precision.preprocess", {}),
    "precision.lifting": ("precision.higher_precision", {}),
    "precision.lowering": ("precision.conversion", {"Lowered": "ConvertedGraph", "lower": "convert"}),
    "precision.magnitudes": ("precision.activation_ranges", {}),
    "precision.pins": ("precision.keep_fp32", {}),
    "runtime.bare": ("runtime.introspect", {}),
    "runtime.calls": ("runtime.executor", {"Calls": "Executor"}),
    "runtime.copiers": ("runtime.copy_threads", {}),
    "runtime.hosted": ("runtime.framework_engine", {"Hosted": "FrameworkEngine"}),
    "runtime.kernels": ("runtime.kernel_cache", {}),
    "runtime.lanes": ("runtime.inflight", {"Lane": "InflightRequest"}),
    "runtime.program": ("runtime.loaded_engine", {"Program": "LoadedEngine"}),
    "runtime.slot": ("runtime.execution_context", {"Slot": "ExecutionContext"}),
    "runtime.slots": ("runtime.context_pool", {"Slots": "ContextPool"}),
}


def add_old_names(namespace: dict[str, Any], old_module: str | None = None) -> None:
    """Give a module's contents their old names too. A module that has kept its own name calls this itself."""
    names = RENAMED[(old_module or namespace["__name__"]).removeprefix("pipeline.")][1]
    namespace.update({old: namespace[new] for old, new in names.items()})


class _Importer:
    """Python asks this last, for a module that it has found nowhere else."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == "pipeline" and module in RENAMED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = importlib.import_module(f"pipeline.{RENAMED[module.__name__.removeprefix('pipeline.')][0]}")
        add_old_names(vars(new), module.__name__)
        sys.modules[module.__name__] = new


def install() -> None:
    sys.meta_path.append(_Importer())
