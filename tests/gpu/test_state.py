"""What only a GPU shows of a session. tests/integration has its results, which are the engine's on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, graph, normal

from pipeline.runtime import Engine

pytestmark = pytest.mark.gpu


def test_sessions_on_many_threads_share_one_cuda_graph_and_no_state(project):
    model = graph("(float[1, 4] x, float[1, 4] h) => (float[1, 4] y, float[1, 4] sum) { sum = Add(h, x) y = Neg(sum) }")
    project.single("onnx", model, {"x": normal(1, 4)}, state={"h": "sum"})
    assert project.entry()["status"] == "passed"
    with Engine.load(project.engine_folder()) as engine:

        def stream(seed):
            session, xs = engine.session(), normal(50, 1, 4, seed=seed)
            feeds = ({"x": engine.to_device({"x": x, "h": x})["x"] if seed % 2 else x} for x in xs)
            assert_close([session(feed)["y"] for feed in feeds], -np.cumsum(xs, axis=0))

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(stream, range(8)))
        assert engine.graph_count == 1


def test_a_state_may_set_a_shape(project):
    model = graph(
        """(float[1, 4] x, int64[1] count) => (float[n, 4] y, int64[1] next) {
        rows = Slice(table, zero, count) y = Add(rows, x) next = Add(count, one) }""",
        table=normal(64, 4),
        zero=[0],
        one=[1],
    )
    inputs = {"count": {"values": {"min": [1], "max": [64]}}}
    project.single("onnx", model, {"x": normal(1, 4), "count": np.array([1])}, state={"count": "next"}, inputs=inputs)
    assert project.entry()["status"] == "passed"
    with Engine.load(project.engine_folder()) as engine:
        (session := engine.session())({"x": normal(1, 4), "count": np.array([1])})
        assert_close(session({"x": normal(1, 4)})["y"], normal(64, 4)[:2] + normal(1, 4))
