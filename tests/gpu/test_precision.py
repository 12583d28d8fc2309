"""Lower precisions, budgets and repair. With a GPU these judge real engines, and without one their graphs."""

import numpy as np
import pytest
from integration.test_precision import MLP, kept
from support import BACKEND, RELEASE, graph, normal


@pytest.mark.gpu
def test_repair_by_engine_scores_real_engines(project):
    """The second product is too small for fp16, which no range shows and no fusion hides."""
    factors = {"w0": 1e-4, "w1": 1e-4, "w2": 1e4, "w3": 1e4}
    weights = {name: normal(512, 512, seed=n) * np.float32(k / 16) for n, (name, k) in enumerate(factors.items())}
    engine = {"precision": "fp16", "repair": "engine", "dims": {"batch": 2048}, "search": {"min_share": 0.2}}
    # A weakly typed builder takes fp16 only where that is faster: on large matmuls, without TF32.
    engine["build"] = {"tf32": False, "optimization_level": 1}
    project.single("onnx", graph(MLP.replace("32", "512"), **weights), {"x": normal(4096, 512)}, engine)
    entry = project.entry()
    assert (entry["status"], entry["repair"]["scored_on"], entry["repair"]["outcome"]) == ("passed", "engine", "met")
    # Under weak typing, keeping a matmul's neighbours in fp32 can make the builder keep it there too.
    enough = {"MatMul_4", "MatMul_2"} if BACKEND.name == "tensorrt" and RELEASE < (10, 0) else {"MatMul_4"}
    assert enough & kept(entry) and entry["repair"]["error_before"] > 0.1
