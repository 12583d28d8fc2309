"""The `onnx.backend` interface. `python -m benchmarks.conformance` takes it through ONNX's own tests."""

import numpy as np
import onnx
import pytest
from support import assert_close, dense, normal
from unit.test_backend import SUM

from pipeline import backend


@pytest.mark.gpu
def test_engines_are_kept_by_shape_and_by_constant():
    prepared = backend.prepare(SUM, device="CUDA:0", max_engines=2)
    x = normal(2, 3)
    for feed, axis, count in ((x, 0, 1), (2 * x, 0, 1), (x, 1, 2), (x, 0, 2)):
        outputs = prepared.run([feed, np.array([axis])])
        assert_close(outputs[0], feed.sum(axis))
        assert outputs["y"] is outputs[0] and len(prepared.engines) == count
    kept = prepared.engines[-1]
    assert_close(prepared.run({"x": normal(5, 3), "axes": [0]}).y, normal(5, 3).sum(0))
    assert len(prepared.engines) == 2 and prepared.engines[0] is kept


@pytest.mark.gpu
def test_run_model_and_run_node(tmp_path):
    onnx.save(dense(), file := tmp_path / "m.onnx")
    for model in (dense(), dense().SerializeToString(), file):
        assert_close(backend.run_model(model, normal(3, 8))[0], np.tanh(normal(3, 8) @ normal(8, 4)))
    x = normal(2, 6)
    values, places = backend.run_node(onnx.helper.make_node("TopK", ["x", "k"], ["v", "i"]), [x, np.array([2])])
    assert places.dtype == np.int64 and places.tolist() == np.argsort(-x)[:, :2].tolist()
    assert_close(values, -np.sort(-x)[:, :2])
    with pytest.warns(UserWarning, match="no float64"):
        (doubled,) = backend.run_node(onnx.helper.make_node("Add", ["x", "x"], ["y"]), [x.astype(float)] * 2)
    assert doubled.dtype == np.float64
    assert_close(doubled, 2 * x)


@pytest.mark.gpu
def test_a_model_with_no_input_left_gives_numpy_arrays():
    (steps,) = backend.run_node(onnx.helper.make_node("Range", ["a", "b", "c"], ["y"]), list(map(np.int32, (9, 3, -2))))
    assert steps.tolist() == [9, 7, 5]


@pytest.mark.gpu
def test_nodes_that_tensorrt_misreads_or_lacks_are_rewritten():
    x = normal(1, 1, 8, 8)
    pool = onnx.helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[2, 2], strides=[4, 4], ceil_mode=1)
    assert_close(backend.run_node(pool, [x])[0], x.reshape(1, 1, 2, 4, 2, 4)[:, :, :, :2, :, :2].max(axis=(3, 5)))
    scatter = onnx.helper.make_node("ScatterND", ["x", "at", "new"], ["y"], reduction="add")
    feed = [np.zeros((3, 2), "f"), np.int64([[0], [1], [1]]), np.float32([[-np.inf, 1], [2, np.inf], [np.nan, 3]])]
    np.testing.assert_array_equal(backend.run_node(scatter, feed)[0], [[-np.inf, 1], [np.nan, np.inf], [0, 0]])
