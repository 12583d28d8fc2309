"""Export a module to ONNX with either of PyTorch's exporters."""

import ast
import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import onnx
import onnx_ir as ir
import torch

from pipeline.config.model import ExportSettings
from pipeline.console import warn
from pipeline.data import batches
from pipeline.data.interface import Interface
from pipeline.errors import BadSetting, PipelineError, summary
from pipeline.files import BackingFolder
from pipeline.graph import canonical, files
from pipeline.graph.rewrites import attention
from pipeline.runtime.manifest import Arrays, related
from pipeline.sources.torch import assumptions
from pipeline.sources.torch.assumptions import Audit
from pipeline.sources.torch.calling import Flat, inference
from pipeline.sources.torch.substitutes import dense_experts

DEFAULT_OPSET = 18
_OLDEST_DYNAMO_OPSET = 18


def export(flat: Flat, interface: Interface, example: Arrays, settings: ExportSettings) -> tuple[ir.Model, str]:
    opset = settings.opset or DEFAULT_OPSET
    exporters = {"dynamo": _dynamo, "torchscript": _torchscript}
    if settings.exporter != "auto":
        exporters = {settings.exporter: exporters[settings.exporter]}
    elif isinstance(flat.model, torch.jit.ScriptModule) or opset < _OLDEST_DYNAMO_OPSET:
        del exporters["dynamo"]
    elif _recurs_over_a_dynamic_axis(flat, interface):
        exporters = dict(reversed(exporters.items()))  # dynamo builds the length of an RNN's input into the graph
    tensors = flat.tensors(_widened(flat, interface, example))
    failures: list[str] = []
    for name, exporter in exporters.items():
        flat.audit = audit = Audit() if exporter is _torchscript else None
        try:
            with quiet(), inference(), dense_experts(flat):
                model = exporter(flat, interface, tensors, opset)
        except Exception as error:
            failures.append(f"The {name} exporter failed with {summary(_first_cause(error))}")
            continue
        finally:
            flat.audit = None
        if not settings.opset and (needed := _opset_needed(model)) > opset:
            return export(flat, interface, example, settings.model_copy(update={"opset": needed, "exporter": name}))
        if model.opset_imports[""] != opset:
            raise BadSetting(("opset",), f"the {name} exporter cannot write this model at opset {opset}. Remove this.")
        if audit:
            _note(audit, model, is_chosen=settings.exporter != "auto")
        if failures:
            warn(
                f"{failures[0].splitlines()[0][:300]}\n"
                f"The {name} exporter is used instead. Set `exporter: {name}` to skip the first try."
            )
        return model, name
    raise PipelineError("\n".join([*failures, "Rewrite the operation that is named, or try another `opset`."]))


def _opset_needed(model: ir.Model) -> int:
    """The exporter writes some operators, such as DeformConv, at an opset that does not have them yet."""
    operators = {node.op_type for node in model.graph.all_nodes() if not node.domain and onnx.defs.has(node.op_type)}
    opsets = range(model.opset_imports[""], onnx.defs.onnx_opset_version() + 1)
    return next(opset for opset in opsets if all(onnx.defs.has(operator, opset) for operator in operators))


def _recurs_over_a_dynamic_axis(flat: Flat, interface: Interface) -> bool:
    return bool(interface.ranges.keys() - {interface.batch}) and any(
        isinstance(m, torch.nn.RNNBase) for m in flat.modules()
    )


def _note(audit: Audit, model: ir.Model, is_chosen: bool) -> None:
    """Refuse what tracing is known to get wrong, and leave the rest for `checks.soundness` to try."""
    writes, on_data, branches = (
        ", ".join(dict.fromkeys(lines)) for lines in (audit.lost_writes, audit.on_data, audit.on_data + audit.on_sizes)
    )
    if writes:
        raise PipelineError(
            f"The model writes in place through a view at {writes}, and the TorchScript exporter, which it needs, "
            "would lose that. Assign the result instead, as in x = x.clamp(…) or x[i] = …."
        )
    if on_data and not is_chosen:
        raise BadSetting(
            ("exporter",),
            f"the model branches on its data at {on_data}, or reads it into Python or NumPy, and an export would keep "
            "one sample's side or value as a constant. Use torch.where or torch.cond; or, if that is always right, set "
            "`exporter: torchscript`.",
        )
    model.meta["warnings"] = [f"Tracing keeps one side of the Python branches at {branches}."] if branches else []
    model.meta.update(traced=not on_data, branches=bool(branches) and not on_data)


def _widened(flat: Flat, interface: Interface, example: Arrays) -> Arrays:
    """Repeat dynamic axes of size 1, which tracing would take for constants, where the model allows that."""
    point = batches.point_of(example, interface)
    wider = batches.resize(
        example, interface, related(interface.ranges, {axis: max(size, 2) for axis, size in point.items()})
    )
    try:
        with inference():
            outputs = flat(*flat.tensors(wider))
    except Exception:
        return example
    return wider if len(outputs) == len(interface.outputs) and not flat.lists else example


def _dynamo(flat: Flat, interface: Interface, tensors: tuple[torch.Tensor, ...], opset: int) -> ir.Model:
    dynamic = tuple(
        {position: torch.export.Dim.DYNAMIC for position, axis in enumerate(tensor.shape) if isinstance(axis, str)}
        for tensor in interface.inputs
    )
    program = torch.onnx.export(
        flat,
        tensors,
        dynamo=True,
        opset_version=opset,
        dynamic_shapes=(dynamic,) if any(dynamic) else None,
        verbose=False,
    )
    assert program is not None
    model = program.model
    model.meta["guards"] = assumptions.guards(program.exported_program, interface.inputs)
    canonical.rename_ends(
        model,
        {str(value.name): tensor.name for value, tensor in zip(model.graph.inputs, interface.inputs, strict=True)},
        {tensor.name: str(value.name) for value, tensor in zip(model.graph.outputs, interface.outputs, strict=True)},
    )
    canonical.rename_by_position(model, _module_of)
    attention.MergeKeyTransposes().apply(model)  # now, while the nodes say where they came from
    return model


def _module_of(node: ir.Node) -> str:
    """Return the path of the module that a node came from, such as `layer1.0.conv1`."""
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    return str(scopes[-2]).removeprefix("model").lstrip(".") if len(scopes) > 1 else ""


def _torchscript(flat: Flat, interface: Interface, tensors: tuple[torch.Tensor, ...], opset: int) -> ir.Model:
    dynamic = {t.name: {i: axis for i, axis in enumerate(t.shape) if isinstance(axis, str)} for t in interface.inputs}
    folder = BackingFolder()
    torch._C._jit_set_onnx_log_enabled(False)  # or a failure prints the whole graph
    path = folder.path / files.MODEL
    scripted = any(isinstance(module, torch.jit.ScriptModule) for module in flat.modules())
    torch.onnx.export(
        # The exporter's own tracer cannot enter a scripted submodule.
        torch.jit.trace(flat, tensors, check_trace=False) if scripted else flat,  # type: ignore[no-untyped-call]
        tensors,
        str(path),
        dynamo=False,
        opset_version=opset,
        input_names=[tensor.name for tensor in interface.inputs],
        output_names=[tensor.name for tensor in interface.outputs],
        dynamic_axes=dynamic,
    )
    model = files.load(path)
    model.meta["folder"] = folder  # a large model's weights are read from it later
    return model


def _first_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide the exporters' notices and graph dumps."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
