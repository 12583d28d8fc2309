"""`build:` options and plugins, on the real builder."""

import json
import shutil

import numpy as np
import pytest
from support import DATA, HAS_GPU, compile_plugin, dense, graph, normal

from pipeline.errors import EngineError, PipelineError
from pipeline.runtime import Engine, Manifest, trt
from pipeline.runtime.signature import Call, Signature

X = normal(16, 8)
Y = np.tanh(X @ normal(8, 4))
on_rtx = {"backend": "rtx"}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        ({"hardware_compatibility": "ampere_plus"}, "lacks this option.*`backend: tensorrt`"),
        ({"version_compatible": True}, "lacks this option"),
        ({"timing_cache": True}, "lacks this option"),
        ({"sparsity": True}, "lacks this option"),
        ({"dla": True}, "lacks this option"),
        ({"architectures": "9.0"}, "has no ComputeCapability.SM90"),
        ({"architectures": "hopper"}, "such as 8.9 or sm89"),
        ({"weight_streaming": {"budgt": 0}}, "Did you mean 'budget'"),
        ({"profiles": [{"batch": {"max": 99}}]}, r"0\.batch: 99 is outside the engine's range, 1 to 16"),
        ({"profiles": [{"bach": 2}]}, "Did you mean 'batch'"),
        ({"profiles": [{"batch": {"mx": 2}}]}, "Did you mean 'max'"),
    ],
)
def test_an_option_that_cannot_be_met_is_an_error(project, build, message):
    project.single(
        "onnx", dense(), {"x": X}, {**on_rtx, "precision": "fp16" if "dla" in build else "fp32", "build": build}
    )
    with pytest.raises(PipelineError, match=rf"params.yaml:\d+: engines.e.build.{next(iter(build))}.*{message}"):
        project.update()


@pytest.mark.engine_or_graph
def test_stated_profiles_are_built_chosen_and_each_checked_at_its_ends(project):
    profiles = [{"batch": {"min": 2, "opt": 4, "max": 6}}, {"batch": 12}]
    project.single("onnx", dense(), {"x": X}, {"build": {"profiles": profiles}})
    entry = project.expect({"x": X[:5]}, y=Y[:5])
    assert {2, 4, 6, 12, 1, 16} <= {shape["batch"] for shape in entry["shapes"]}
    signature = Signature(project.manifest())
    assert [signature.profile(Call(((size, 8),))) for size in (2, 6, 12, 1, 7, 16)] == [0, 0, 1, 2, 2, 2]
    assert list(entry.get("timings", ())) == ["batch=4", "batch=12"] * HAS_GPU


WIDE = "(float[batch, 256] x) => (float[batch, 256] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }"


def wide(seed=0):
    a, b, x = normal(256, 256, seed=seed), normal(256, 256, seed=seed + 1), normal(4, 256)
    return graph(WIDE, a=a, b=b), {"x": x}, np.maximum(x @ a, 0) @ b


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_rtx_strips_weights_only_on_a_gpu(project):
    project.single("onnx", dense(), engine={"build": {"strip_weights": True}})
    with pytest.raises(PipelineError, match="stripped engines only on a GPU"):
        project.update()


@pytest.mark.engine_or_graph
def test_weight_streaming(project):
    model, feed, want = wide()
    project.single("onnx", model, feed, {"build": {"weight_streaming": {"budget": 0}}})
    project.expect(feed, y=want)
    assert json.loads((project.engine_folder() / "manifest.json").read_text())["format_version"] == 2
    with pytest.raises(EngineError, match="takes no other weights"):
        Engine.load(project.engine_folder(), weights="other.onnx")


def test_a_manifest_of_the_first_release_opens_whole_and_plain_engines_keep_its_version(project):
    stored = json.loads((DATA / "manifest-1/manifest.json").read_text())
    Manifest.load(DATA / "manifest-1").save(project.root)
    assert stored.items() <= json.loads((project.root / "manifest.json").read_text()).items()


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_plugin_library_is_loaded_hashed_and_shipped(project):
    compile_plugin(project.root / "models/libmine.so", "First")
    project.single("onnx", dense(), {"x": X}, {"plugins": "models/libmine.so"})
    project.update("build")
    assert "First" in [creator.name for creator in trt.load("rtx").api.get_plugin_registry().all_creators]
    first = project.manifest()
    assert first.plugins == ("plugins/0/libmine.so",) and list(first.files) == list(first.plugins)
    compile_plugin(project.root / "models/libmine.so", "Second")
    assert project.stage("validate").count("plugin Second loaded") == 1 + HAS_GPU, "at build, and at run time"
    assert project.manifest().files != first.files
    (project.engine_folder() / first.plugins[0]).write_bytes(b"other code")
    with pytest.raises(EngineError, match=r"libmine\.so does not match the hash"):
        Engine.load(project.engine_folder())


@pytest.mark.parametrize(("name", "message"), [("models/p.py", "ZeroDivisionError"), ("models/p.so", "OSError")])
def test_a_plugin_that_cannot_be_loaded_is_named(project, name, message):
    project.write(name, "1 / 0")
    project.single("onnx", dense(), engine={"plugins": [name]})
    with pytest.raises(PipelineError, match=rf"plugin {name} cannot be loaded.*{message}"):
        project.update()


CUSTOM = """
import torch
class Twice(torch.autograd.Function):
    forward = staticmethod(lambda context, x: 2 * x)
    symbolic = staticmethod(lambda g, x: g.op("mine::Twice", x).setType(x.type()))
class Net(torch.nn.Linear):
    def forward(self, x): return Twice.apply(super().forward(x))
def build(): return Net(8, 4)
"""


def test_a_custom_operator_reaches_the_builder_and_rtx_says_which_backend_can(project):
    project.write("models/net.py", CUSTOM)
    project.single("torch", "models/net.py:build", {"x": X}, on_rtx, exporter="torchscript")
    with pytest.raises(PipelineError, match=r"Twice.*under `plugins`"):
        project.update()
    engine = {**on_rtx, "plugins": str(DATA / "twice_plugin.py")}
    project.single("torch", "models/net.py:build", {"x": X}, engine, exporter="torchscript")
    with pytest.raises(PipelineError, match=r"(?s)has no plugin layers.*Twice node.*`backend: tensorrt`"):
        project.update()
