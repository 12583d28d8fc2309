"""The runtime against NVIDIA's real TensorRT modules. Their lean runtime installs anywhere, and builds nothing."""

import sys

import pytest
from support import DATA, REPOSITORY, compile_plugin, shell

pytestmark = pytest.mark.slow
# Every member that pipeline/runtime uses when the backend is TensorRT.
USED = {
    "Runtime": "deserialize_cuda_engine engine_host_code_allowed DLA_core",
    "ICudaEngine": "create_execution_context device_memory_size_v2 get_tensor_location streamable_weights_size "
    "weight_streaming_budget_v2",
    "IExecutionContext": "execute_async_v3 get_tensor_shape profiler set_device_memory set_input_shape "
    "set_optimization_profile_async set_output_allocator set_tensor_address",
    "IOutputAllocator": "__init__",  # its other members exist only in a subclass
    "IProfiler": "report_layer_time",
    "Refitter": "refit_cuda_engine",
    "ExecutionContextAllocationStrategy": "USER_MANAGED",
    "TensorLocation": "HOST",
}
SCRIPT = f"""
import dataclasses, pathlib, pytest
from pipeline.runtime import EngineError, Manifest, compatibility, plugins, refit, trt

manifest = dataclasses.replace(
    Manifest.load({str(DATA / "manifest-1")!r}),
    backend="tensorrt", toolchain={{"tensorrt": "10.3.0"}}, options={{"version_compatible": True}},
)
backend = compatibility.load_backend(manifest)
api = backend.api
assert not [(k, name) for k, names in {USED!r}.items() for name in names.split() if not hasattr(getattr(api, k), name)]
assert "strategy" in api.ICudaEngine.create_execution_context.__doc__
assert [backend.dtype_name(backend.dtype(name)) for name in trt._DTYPES.values()] == list(trt._DTYPES.values())
with pytest.raises(EngineError, match="built with TensorRT 12.0"):
    compatibility.load_backend(dataclasses.replace(manifest, toolchain={{"tensorrt": "12.0"}}))
with pytest.raises(EngineError, match="lean runtime"):
    refit.apply(backend, None, None)
for file in ("libmine.so", {str(DATA / "twice_plugin.py")!r}):
    plugins.load(backend, pathlib.Path(file))
assert {{"Mine", "Twice"}} <= {{creator.name for creator in api.get_plugin_registry().all_creators}}
print(backend)
"""


@pytest.mark.parametrize("release", ["10.16", "11.4"])
def test_the_runtime_fits_the_real_module(release, tmp_path):
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--target",
        "lean",
        f"tensorrt-lean-cu13=={release}.*",
    ]
    shell(*install, cwd=tmp_path)
    compile_plugin(tmp_path / "libmine.so", "Mine")
    assert f"TensorRT {release}." in shell(sys.executable, "-c", SCRIPT, cwd=tmp_path, PYTHONPATH="lean")
    source = "".join(
        file.read_text(encoding="utf-8")
        for part in ("runtime", "backends")
        for file in REPOSITORY.glob(f"pipeline/{part}/*.py")
    )
    assert [name for names in USED.values() for name in names.split() if name not in source] == []
