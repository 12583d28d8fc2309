"""Turn an ONNX file into a TensorRT network, or list every node that stands in the way."""

import re
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from pipeline.backends.base import Parser
from pipeline.building.builder import Builder
from pipeline.errors import PipelineError
from pipeline.graph import edit, files, known_issues, lint, upcast
from pipeline.graph.rewrites import opset17
from pipeline.graph.rewrites.base import rewrite_named
from pipeline.runtime.trt import Backend, clean_message


class Refused(PipelineError):
    """TensorRT cannot take some nodes of a graph."""

    faults: Sequence[str] = ()


def _refusal(backend: Backend, faults: Sequence[str]) -> Refused:
    error = Refused(f"{backend} cannot take this graph:" + "".join(f"\n  {fault}" for fault in faults))
    error.faults = faults
    return error


def _supports(backend: Backend, parser: Any, node: ir.Node) -> bool:
    if node.op_type in backend.spec.unsupported_operators:
        return False
    unlisted = backend.spec.parser(backend.version).unlisted_operators
    return parser is None or node.op_type in unlisted or bool(parser.supports_operator(node.op_type))


def refuse_operators(backend: Backend, nodes: Sequence[ir.Node], or_plugins: bool = False) -> None:
    """Refuse the operators that TensorRT takes in no form. This needs no shapes.

    With `or_plugins`, a name that ONNX does not define is let through, as it may be one of TensorRT's own plugins.
    """
    nodes = [node for node in nodes if not or_plugins or onnx.defs.has(node.op_type)]
    if opset := backend.spec.parser(backend.version).newest_opset:
        nodes = [node for node in nodes if not opset17.is_expanded(node, opset)]
    builder = backend.create_builder()
    network = backend.create_network(builder)
    parser = backend.api.OnnxParser(network, backend.logger)
    if lacking := [node for node in nodes if not node.domain and not _supports(backend, parser, node)]:
        raise _refusal(backend, lint.describe_faults((node, "not supported") for node in lacking))


def parse(builder: Builder, path: Path, skip_rewrites: Collection[str] = (), is_half: bool = False) -> Any:
    """Fill the builder's network. Return the parser, which owns the weights and must outlive the build."""
    backend = builder.backend
    needs = backend.spec.parser(backend.version)
    model, is_adapted = files.load(path), bool(needs.newest_opset or builder.weakly_typed)
    if is_adapted:
        edit.infer_types(model)
    faster = needs.faster if is_half and not builder.is_refittable else ()
    # The faster forms come first, as one may bring out a fault: a folded stride can leave a 1x1 convolution.
    for name in (name for name in (*faster, *needs.rewrites) if name not in skip_rewrites):
        rewrite = rewrite_named(name)
        if not (rewrite.replaces_weights and builder.is_refittable) and (changed := rewrite.apply(model).changed):
            builder.rewrites[name] = len(changed)
    if faults := known_issues.find(model) or [fault for n in model.graph.all_nodes() if (fault := _misread(needs, n))]:
        raise _refusal(backend, faults)
    if not (is_adapted or builder.rewrites):
        del model
        return _parse(backend, builder.network, path)
    to_float = upcast.UpcastGraph()
    had_fp16 = builder.weakly_typed and to_float.apply(model).modified
    with tempfile.TemporaryDirectory() as folder:
        files.save(model, adapted := Path(folder, files.MODEL))
        parser = _parse(backend, builder.network, adapted)
    if had_fp16:
        builder.allow_fp16(to_float.kept, {str(value.name) for value in edit.values(model)})
    return parser


def _misread(needs: Parser, node: ir.Node) -> str | None:
    """Describe a node that the parser would take, and build wrongly."""
    if node.domain or not (needs.newest_opset and onnx.defs.has(node.op_type, needs.newest_opset)):
        return None
    known, latest = onnx.defs.get_schema(node.op_type, needs.newest_opset), onnx.defs.get_schema(node.op_type)
    unread = [
        name
        for name, attribute in node.attributes.items()
        if name in latest.attributes
        and (name not in known.attributes or name == needs.ignored_attributes.get(node.op_type))
        and not opset17.has_no_effect(attribute, latest)
    ]
    unread += [
        p.name for p, v in zip(latest.inputs[known.max_input :], node.inputs[known.max_input :], strict=False) if v
    ]
    if not unread:
        return None
    return f"{edit.label(node)}: its `{unread[0]}` would be ignored. Install a later TensorRT, or write it another way."


def _parse(backend: Backend, network: Any, path: Path) -> Any:
    nodes, inputs = _outline(path)
    if not backend.spec.has_plugin_layers:
        _refuse_plugin_layers(backend, nodes)
    parser = backend.api.OnnxParser(network, backend.logger)
    try:
        parsed = parser.parse_from_file(str(path))  # unlike parse(bytes), this finds external weights
    except RuntimeError as failure:
        if "nvinfer_vc_plugin" not in str(failure):
            raise
        why = "its plugin is in libnvinfer_vc_plugin, which is not installed (NVIDIA's tar and deb packages have it)"
        faults = lint.describe_faults((node, why) for node in nodes if node.op_type == "RoiAlign")
        raise _refusal(backend, faults or [str(failure)]) from None
    errors = [parser.get_error(index) for index in range(0 if parsed else parser.num_errors)]
    reasons: dict[str, str] = {}
    for error in errors:
        reasons.setdefault(_node_name(error, nodes), _reason(error.desc()))
    # The parser stops at its first fault, so each operator is asked about too.
    refused = []
    for node in nodes:
        known = _supports(backend, None if parsed else parser, node)
        reason = reasons.pop(str(node.name), None)
        if not known or reason is not None:
            refused.append((node, str(reason) if known else "not supported"))
    faults = [*lint.describe_faults(refused), *reasons.values()]
    if faults or not parsed:
        logged = backend.take_errors()
        raise _refusal(backend, faults or [logged])
    for index, name in enumerate(inputs if len(inputs) == network.num_inputs else ()):
        if network.get_input(index).name not in inputs:  # the parser gives one that feeds a Loop the body's name for it
            network.get_input(index).name = name
    return parser


def _node_name(error: Any, nodes: list[ir.Node]) -> str:
    """TensorRT 8.6 gives only a position in the main graph, whose nodes come first."""
    if hasattr(error, "node_name"):
        return str(error.node_name())
    return str(nodes[error.node()].name) if 0 <= error.node() < len(nodes) else ""


def _outline(path: Path) -> tuple[list[ir.Node], list[str]]:
    """Return bare nodes and the inputs' names, so that the weights are not held while TensorRT reads them."""
    graph = files.load(path).graph
    nodes = [ir.Node(n.domain, n.op_type, [], name=n.name) for n in dict.fromkeys([*graph, *graph.all_nodes()])]
    return nodes, [str(value.name) for value in graph.inputs if not value.is_initializer()]


def _refuse_plugin_layers(backend: Backend, nodes: list[ir.Node]) -> None:
    """RTX loads plugins but has no layer for them, and 1.7 aborts the process when its parser meets one."""
    custom = [node for node in nodes if node.domain or not onnx.defs.has(node.op_type)]
    offered = {creator.name for creator in backend.api.get_plugin_registry().all_creators} if custom else set()
    if listed := "".join(f"\n  {edit.label(node)}" for node in custom if node.op_type in offered):
        raise PipelineError(f"{backend} has no plugin layers, and these need one:{listed}\nUse `backend: tensorrt`.")


def _reason(description: str) -> str:
    text = clean_message(description)
    quoted = re.search(r'&& "(.+)"', text)
    return (quoted[1] if quoted else text).rstrip(".!") if text != "false" else "not supported in this form"
