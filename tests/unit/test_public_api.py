"""What programs may rely on. A change here needs the same change in docs/api.md, and may only add."""

import importlib
import inspect
import sys

import pytest
from support import REPOSITORY, shell

PUBLIC = {
    "pipeline": "Result Verdict __version__ accelerate attach optimize",
    "pipeline.runtime": "Batcher Buckets DeviceArray Engine EngineError InputError Manifest QueueFull",
    "pipeline.backend": "TensorRTBackend TensorRTBackendRep prepare run_model run_node supports_device",
    "pipeline.errors": "BadSetting EngineError InputError PipelineError QueueFull SettingsError ShapeError",
    "pipeline.checks.boxes": "match",
    "pipeline.tasks": "load",
}
SIGNATURES = {
    "pipeline:optimize": "(model, samples=None, *, output_dir=None, verbose=False, **settings)",
    "pipeline:accelerate": "(app, run, *, output_dir=None, verbose=False, **settings)",
    "pipeline:attach": "(app, path, device=None, **options)",
    "pipeline:Result.load": "(self, device=0, **options)",
    "pipeline.runtime:Engine.load": (
        "(path, device=0, *, graphs=True, max_graphs=4, cache=True, weights=None, allow_host_code=False, "
        "require_passed=False, pad=True, allow_failed=False)"
    ),
    "pipeline.runtime:Engine.__call__": "(self, feed, *, out=None)",
    "pipeline.runtime:Engine.map": "(self, feeds)",
    "pipeline.runtime:Engine.pinned_inputs": "(self, **sizes)",
    "pipeline.runtime:Engine.warm_up": "(self)",
    "pipeline.runtime:Engine.device_time": "(self, feed, runs=100)",
    "pipeline.runtime:Engine.layer_times": "(self, feed, runs=10)",
    "pipeline.runtime:Engine.layers": "(self)",
    "pipeline.runtime:Engine.close": "(self)",
    "pipeline.runtime:Engine.to_device": "(self, feed)",
    "pipeline.runtime:Engine.session": "(self)",
    "pipeline.tasks:load": "(path, device=0, **options)",
    "pipeline.tasks.serving:Task.__call__": "(self, samples)",
    "pipeline.tasks.serving:Task.generate": "(self, sample, max_new_tokens=None, language=None)",
    "pipeline.runtime:Batcher": "(engine, *, max_delay_ms=1.0, max_queue=1024)",
    "pipeline.runtime:Batcher.call_async": "(self, feed)",
    "pipeline.runtime:Buckets": "(engine, axis, fill=None)",
    "pipeline.runtime:Manifest.load": "(folder)",
    "pipeline.backend:prepare": "(model, device='CUDA:0', *, backend='auto', max_engines=8, **options)",
    "pipeline.backend:run_model": "(model, inputs, device='CUDA:0', **options)",
    "pipeline.backend:run_node": "(node, inputs, device='CUDA:0', outputs_info=None, **options)",
    "pipeline.checks.boxes:match": "(outputs, reference, *, layout=None, output=None, min_score=None, "
    "nms_iou=0.65, match_iou=0.9, score_margin=0.05)",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_module_offers_exactly_the_listed_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(getattr(module, member) for member in module.__all__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_public_signatures_stay_as_released(name):
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(found).parameters.values()]
    assert str(inspect.Signature(parameters)) == SIGNATURES[name]


def test_importing_the_package_imports_no_framework_and_no_onnx():
    script = "import sys, pipeline; pipeline.optimize; print(*sys.modules)"
    loaded = set(shell(sys.executable, "-c", script, cwd=REPOSITORY).split())
    assert not {"torch", "tensorflow", "onnx", "onnx_ir", "dvc"} & loaded
