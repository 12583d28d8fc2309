"""The other routes to an engine: the layer API, Torch-TensorRT and TF-TRT."""

import sys

import numpy as np
import pytest
from integration.test_paths import with_fallback
from support import assert_close, shell

from pipeline.errors import EngineError, InputError, PipelineError
from pipeline.runtime import Engine


@pytest.mark.gpu
def test_torch_tensorrt_reports_what_falls_back_and_loads_in_a_new_process(project):
    pytest.importorskip("torch_tensorrt")
    torch = pytest.importorskip("torch")
    feed = with_fallback(project, precision="fp16")
    entry = project.entry()
    assert entry["status"] == "passed", entry["reason"]
    assert (entry["fallback_operators"], entry["tensorrt_segments"]) == ({"aten.special_i0e.default": 2}, 3)
    assert entry["timings"]["batch=1"]["device_ms"] > 0
    with Engine.load(project.engine_folder()) as engine:
        want = engine(feed)["y"]
        tensors, out = {k: torch.from_numpy(v).cuda() for k, v in feed.items()}, torch.empty(6, 4, device="cuda")
        assert_close(engine(tensors)["y"].cpu(), want)
        assert engine(tensors, out={"y": out})["y"] is out
        assert_close(out.cpu(), want)
        with pytest.raises(InputError, match="batch 1 to 6"):
            engine({name: np.concatenate([array] * 2) for name, array in feed.items()})
    with pytest.raises(EngineError, match="is closed"):
        engine(feed)
    script = """
import numpy; from pipeline.runtime import Engine
numpy.save("y.npy", Engine.load("artifacts/engines/e")(dict(numpy.load("models/data.npz")))["y"])"""
    shell(sys.executable, "-c", script, cwd=project.root)
    assert_close(np.load(project.root / "y.npy"), want)
    with_fallback(project, require_full=True)
    with pytest.raises(PipelineError, match=r"require_full: these operators fall back to PyTorch: aten.special_i0e"):
        project.update()
