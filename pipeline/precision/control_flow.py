"""Hide loops and branches from AutoCast, which leaves their types inconsistent. They stay in float32."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from pipeline.graph import edit


@dataclass(frozen=True)
class Cut:
    """A node taken out of its graph. What it read are now outputs, and what it wrote inputs."""

    node: ir.Node
    reads: list[tuple[ir.Node, int, str]]  # a reader, which of its inputs, and the output that stands for it


def cut_out(model: ir.Model) -> list[Cut]:
    graph, cuts = model.graph, []
    nodes = [node for node in graph if node.op_type in ("If", "Loop", "Scan")]
    if nodes:
        edit.infer_types(model)
    for node in nodes:
        reads: list[tuple[ir.Node, int, str]] = []
        for reader in list(ir.traversal.RecursiveGraphIterator([node])):  # type: ignore[arg-type]
            for index, value in enumerate(reader.inputs):
                if value is not None and value.graph is graph:
                    exit_ = _passed_on(value, f"{node.name}/reads_{len(reads)}", value)
                    graph.insert_before(node, exit_)
                    graph.outputs.append(exit_.outputs[0])
                    reader.replace_input_with(index, None)
                    reads.append((reader, index, str(exit_.name)))
        for index, value in enumerate(node.outputs):
            entry = ir.Value(name=f"{node.name}/writes_{index}", type=value.type, shape=ir.Shape([]))
            follower = _passed_on(entry, str(value.name), value)
            graph.inputs.append(entry)
            graph.insert_before(node, follower)
            ir.convenience.replace_all_uses_with(value, follower.outputs[0], replace_graph_outputs=True)
            value.name = entry.name
        graph.remove(node)
        cuts.append(Cut(node, reads))
    return cuts


def _passed_on(value: ir.Value, name: str, like: ir.Value) -> ir.Node:
    """Return an Identity. ONNX's checker wants some shape at a graph's ends, though only types are inferred."""
    node = ir.node("Identity", [value], name=name)
    result = node.outputs[0]
    result.name, result.type, result.shape = name, like.type, like.shape or ir.Shape([])
    return node


def splice_in(model: ir.Model, cuts: list[Cut]) -> None:
    if not cuts:
        return
    graph = model.graph
    ends = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for cut in cuts:
        for reader, index, name in cut.reads:
            reader.replace_input_with(index, ends[name])
            graph.outputs.remove(ends[name])
        for value in cut.node.outputs:
            ir.convenience.replace_all_uses_with(ends[value.name], value)
            graph.inputs.remove(ends[value.name])
        graph.append(cut.node)
    graph.sort()
    for value in (value for node in graph for value in node.outputs if not value.is_graph_output()):
        value.shape = None
