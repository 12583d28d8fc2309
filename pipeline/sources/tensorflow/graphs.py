"""Load TensorFlow 1 graphs: a frozen .pb file, or a .meta file with its checkpoint."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from pipeline.config.model import SourceSettings
from pipeline.errors import BadSetting, suggest
from pipeline.sources.tensorflow.loaded import LoadedGraph, declared
from pipeline.user import code

_NEVER_OUTPUTS = ("Const", "Placeholder", "NoOp", "Assert")


def load(path: Path, settings: SourceSettings) -> LoadedGraph:
    with code.blaming(f"Loading {path}"):
        graph = _from_checkpoint(path, settings) if path.suffix == ".meta" else _from_frozen(path, settings)
        wrapped = tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(graph, name=""), [])
    outputs = list(settings.outputs) or _loose_ends(graph)
    needed = tf.compat.v1.graph_util.extract_sub_graph(graph, _nodes(graph, outputs))
    inputs = {
        node.name: wrapped.graph.get_tensor_by_name(f"{node.name}:0")
        for node in needed.node
        if node.op == "Placeholder"
    }
    fetches = [wrapped.graph.get_tensor_by_name(name if ":" in name else f"{name}:0") for name in outputs]
    function = wrapped.prune(list(inputs.values()), fetches)

    def call(feed: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(outputs, function(*(feed[name] for name in inputs)), strict=True))

    return LoadedGraph(call, [declared(name, tensor) for name, tensor in inputs.items()], list)


def _from_frozen(path: Path, settings: SourceSettings) -> Any:
    if settings.weights:
        raise BadSetting(("weights",), "a frozen graph holds its weights. Remove this.")
    return tf.compat.v1.GraphDef.FromString(path.read_bytes())


def _from_checkpoint(path: Path, settings: SourceSettings) -> Any:
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        saver = tf.compat.v1.train.import_meta_graph(str(path), clear_devices=True)
        graph = session.graph.as_graph_def()
        if not settings.outputs:
            raise BadSetting(
                ("outputs",), "a TF1 checkpoint also holds the training graph. Name the output nodes here."
            )
        saver.restore(session, settings.weights or str(path.with_suffix("")))
        return tf.compat.v1.graph_util.convert_variables_to_constants(
            session, graph, _nodes(graph, list(settings.outputs))
        )


def _nodes(graph: Any, outputs: list[str]) -> list[str]:
    known = {node.name for node in graph.node}
    nodes = [name.partition(":")[0] for name in outputs]
    for name in nodes:
        if name not in known:
            raise BadSetting(("outputs",), f"the graph has no node '{name}'. {suggest(name, _loose_ends(graph))}")
    return nodes


def _loose_ends(graph: Any) -> list[str]:
    """Return the nodes that nothing reads."""
    read = {name.lstrip("^").partition(":")[0] for node in graph.node for name in node.input}
    return [node.name for node in graph.node if node.name not in read and node.op not in _NEVER_OUTPUTS]
