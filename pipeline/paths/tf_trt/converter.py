"""Convert a SavedModel with TF-TRT. This runs as a script in another interpreter, and so imports nothing of ours."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

_SIGNATURE = "serving_default"
_SMALLEST_SEGMENT = 2  # nodes; TF-TRT's own 3 would leave a lone dense layer to TensorFlow
_ENGINES_PER_SEGMENT = 16


def _with_gpu(tf: Any, trt: Any, order: dict[str, Any], options: dict[str, Any]) -> None:
    def feeds() -> Iterator[dict[str, Any]]:
        for file in order["feeds"]:
            with np.load(file) as arrays:
                yield {f"input_{index}": tf.constant(arrays[f"arr_{index}"]) for index in range(len(arrays.files))}

    converter = trt.TrtGraphConverterV2(
        input_saved_model_dir=order["source"],
        use_dynamic_shape=True,
        dynamic_shape_profile_strategy="Range+Optimal",
        use_calibration=False,
        **options,
    )
    converter.convert()
    converter.build(input_fn=feeds)
    converter.save(order["target"])


def _without_gpu(tf: Any, trt: Any, order: dict[str, Any], options: dict[str, Any]) -> None:
    """Only the TF1 converter works with no GPU, and only on a frozen graph."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    loaded = tf.saved_model.load(order["source"])
    served = loaded.signatures[_SIGNATURE]
    frozen, specs = convert_variables_to_constants_v2(served), served.structured_input_signature[1]
    results = dict(zip(sorted(served.structured_outputs), (tensor.name for tensor in frozen.outputs), strict=True))
    with tf.Graph().as_default():
        graph = trt.TrtGraphConverter(
            input_graph_def=frozen.graph.as_graph_def(),
            nodes_denylist=list(results.values()),
            is_dynamic_op=True,
            max_batch_size=None,
            use_calibration=False,
            **options,
        ).convert()
    imported = tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(graph, name=""), [])
    pruned = imported.prune([f"{name}:0" for name in specs], results)
    module = tf.Module()
    module.serve = tf.function(lambda *tensors: pruned(*tensors), input_signature=list(specs.values()))
    tf.saved_model.save(module, order["target"], signatures={_SIGNATURE: module.serve})


def _segments(folder: str) -> int:
    """Count the distinct TRTEngineOp nodes in what was really saved."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    graph = SavedModel.FromString(Path(folder, "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return len({node.name for node in nodes if node.op == "TRTEngineOp"})


def convert(order: dict[str, Any]) -> dict[str, Any]:
    import tensorflow as tf

    if not tf.sysconfig.get_build_info().get("is_tensorrt_build"):
        return {"problem": f"TensorFlow {tf.__version__} in this environment was built without TF-TRT."}
    from tensorflow.compiler.tf2tensorrt import _pywrap_py_utils as linked
    from tensorflow.python.compiler.tensorrt import trt_convert as trt

    if not linked.is_tensorrt_enabled():
        return {"problem": f"TensorFlow {tf.__version__} in this environment has no TensorRT library that it can load."}
    options = {
        "precision_mode": order["precision"],
        "minimum_segment_size": _SMALLEST_SEGMENT,
        "maximum_cached_engines": _ENGINES_PER_SEGMENT,
        **({"max_workspace_size_bytes": order["workspace"]} if order["workspace"] else {}),
    }
    (_with_gpu if order["gpu"] else _without_gpu)(tf, trt, order, options)
    toolchain = {"tensorflow": tf.__version__, "tensorrt": ".".join(map(str, linked.get_loaded_tensorrt_version()))}
    return {"segments": _segments(order["target"]), "toolchain": toolchain}


if __name__ == "__main__":
    given = json.load(sys.stdin)
    Path(given["result"]).write_text(json.dumps(convert(given)), encoding="utf-8")
