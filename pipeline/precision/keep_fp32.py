"""Find the nodes that `keep_fp32` names."""

import re

import onnx_ir as ir

from pipeline.config.precision import Pins
from pipeline.errors import BadSetting, suggest

_LISTED = 30


def find(model: ir.Model, pins: Pins) -> dict[str, str]:
    """Return each pinned node with its reason. A pin that fits no node is a mistake, and is refused."""
    types = {str(node.name): node.op_type for node in model.graph}
    found: dict[str, str] = {}
    for key, wanted, choices, fits in (
        ("op_types", pins.op_types, sorted(set(types.values())), lambda text, name: types[name] == text),
        ("patterns", pins.patterns, list(types), lambda text, name: bool(re.search(text, name))),
        ("nodes", pins.nodes, list(types), lambda text, name: name == text),
    ):
        for text in wanted:
            names = [name for name in types if fits(text, name)]
            if not names:
                hint = suggest(text, choices)
                hint = hint if hint.startswith("Did") or len(choices) <= _LISTED else "See artifacts/simplify/."
                raise BadSetting(("keep_fp32", key), f"'{text}' fits no node of the simplified graph. {hint}")
            found |= dict.fromkeys(names, f"keep_fp32.{key} has '{text}'")
    return found
