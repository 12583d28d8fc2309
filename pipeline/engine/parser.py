"""Turn an ONNX file into a TensorRT network, or list every node that stands in the way."""

import re
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.graph import edit, files, lint
from pipeline.runtime.trt import Backend, clean_message


def parse(backend: Backend, network: Any, path: Path) -> Any:
    """Fill the network. Return the parser, which owns the weights and must outlive the build."""
    parser = backend.api.OnnxParser(network, backend.logger)
    parsed = parser.parse_from_file(str(path))  # unlike parse(bytes), this finds external weights
    errors = [parser.get_error(index) for index in range(0 if parsed else parser.num_errors)]
    reasons: dict[str, str] = {}
    for error in errors:
        reasons.setdefault(error.node_name(), _reason(error.desc()))
    # The parser stops at its first fault, so each operator is asked about too.
    faults = []
    for node in files.load(path).graph.all_nodes():
        known = parsed or parser.supports_operator(node.op_type)
        if backend.name == "rtx" and node.op_type in lint.DATA_DEPENDENT:
            known = False  # some releases parse these, and none builds them
        reason = reasons.pop(str(node.name), None)
        if not known or reason is not None:
            faults.append(f"{edit.label(node)}: {reason if known else 'not supported'}. {lint.way_out(node)}")
    faults += reasons.values()
    if faults or not parsed:
        listed = "".join(f"\n  {fault}" for fault in faults or [backend.take_errors()])
        backend.take_errors()
        raise PipelineError(f"{backend} cannot take this graph:{listed}")
    return parser


def _reason(description: str) -> str:
    text = clean_message(description)
    quoted = re.search(r'&& "(.+)"', text)
    return (quoted[1] if quoted else text).rstrip(".") if text != "false" else "not supported in this form"
