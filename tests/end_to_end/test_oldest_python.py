"""`make test-python-310` runs this in a plain install on Python 3.10."""

import pytest
from support import GOOD, dense, normal


@pytest.mark.engine_or_graph
def test_every_stage_converts_a_model_to_fp16(project):
    project.with_dvc().single("onnx", dense(), {"x": normal(8, 8)}, {"precision": "fp16"})
    project.repro()
    entry = project.metrics["engines"]["e"]
    assert (entry["status"], entry["low_precision_share"], entry["warnings"]) == (GOOD, 1, [])
