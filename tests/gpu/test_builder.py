"""`build:` options and plugins, on the real builder."""

import onnx
import pytest
from integration.test_builder import wide
from support import BACKEND, RELEASE, assert_close, dense

from pipeline.errors import EngineError
from pipeline.runtime import Engine


@pytest.mark.gpu
@pytest.mark.skipif(BACKEND.name == "tensorrt" and RELEASE < (10, 0), reason="TensorRT 8.6 strips no weights")
def test_a_stripped_engine_is_smaller_and_refitted_on_load(project):
    model, feed, want = wide()
    project.single("onnx", model, feed)
    project.update("build")
    whole = (project.engine_folder() / "model.engine").stat().st_size
    project.single("onnx", model, feed, {"build": {"strip_weights": True}})
    project.expect(feed, y=want)
    assert (project.engine_folder() / "model.engine").stat().st_size < whole - 256 * 256 * 4
    onnx.save(wide(seed=5)[0], project.engine_folder() / "weights.onnx")
    with pytest.raises(EngineError, match=r"weights\.onnx does not match the hash"):
        Engine.load(project.engine_folder())


@pytest.mark.gpu
def test_a_refittable_engine_takes_other_weights(project):
    (model, feed, want), (other, _, other_want) = wide(), wide(seed=5)
    project.single("onnx", model, feed, {"build": {"refit": True}})
    project.expect(feed, y=want)
    with Engine.load(project.engine_folder(), weights=project.write("other.onnx", other)) as engine:
        assert_close(engine(feed)["y"], other_want)
    with pytest.raises(EngineError, match="do not fit the engine"):
        Engine.load(project.engine_folder(), weights=project.write("wrong.onnx", dense()))
