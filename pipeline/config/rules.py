"""Which settings of an engine go together, on any machine."""

from pipeline.config.engine import Engine
from pipeline.config.model import Model
from pipeline.config.precision import QUANTIZED, Pins
from pipeline.errors import BadSetting

_FRAMEWORKS = {"torch-tensorrt": "torch", "tf-trt": "tensorflow"}
_PRECISIONS = {"torch-tensorrt": ("fp32", "fp16", "bf16"), "tf-trt": ("fp32", "fp16"), "network": ("fp32", "fp16")}
_TORCH_OPTIONS = {"workspace", "optimization_level", "tf32", "aux_streams", "sparsity"}
_NEED_A_GRAPH = {"tune", "refit", "strip_weights"}


def check(engine: Engine, model: Model) -> None:
    if engine.io == "fp16" and engine.precision != "fp16":
        raise BadSetting(("io",), "this needs `precision: fp16`. Set that, or remove it.")
    if engine.path != "onnx":
        _check_path(engine, model)
    if engine.precision in QUANTIZED and not model.data:
        raise BadSetting(
            ("precision",),
            f"{engine.precision} is calibrated on real samples, and the model has no `data`. Add some, or use fp16. "
            "A model that is quantized already needs none under `precision: fp32`.",
        )
    if engine.build.dla and engine.precision != "fp16":
        raise BadSetting(("build", "dla"), "this needs `precision: fp16`. Set that, or remove it.")


def _check_path(engine: Engine, model: Model) -> None:
    path = engine.path
    if (framework := _FRAMEWORKS.get(path, model.framework)) != model.framework:
        raise BadSetting(("path",), f"{path} takes {framework} models, and this one is {model.framework}. Use onnx.")
    if path == "tf-trt" and (model.nchw or model.source.endswith(".tflite")):
        raise BadSetting(("path",), "tf-trt takes neither a TFLite file nor `nchw`. Use onnx.")
    if path == "network" and not engine.network:
        raise BadSetting(("path",), "name the function that adds the layers, as in `network: models/net.py:fill`.")
    if engine.precision not in _PRECISIONS[path]:
        problem = f"`path: {path}` builds {', '.join(_PRECISIONS[path])}. Only `path: onnx` builds {engine.precision}."
        raise BadSetting(("precision",), problem)
    stated = set(engine.build.model_dump(exclude_defaults=True))
    lacking = {
        "torch-tensorrt": stated - _TORCH_OPTIONS,
        "tf-trt": stated - {"workspace"},
        "network": stated & _NEED_A_GRAPH,
    }
    used: dict[tuple[str, ...], object] = {
        ("preprocess",): engine.preprocess,
        ("io",): engine.io != "fp32",
        ("keep_fp32",): engine.keep_fp32 != Pins(),
        ("repair",): engine.repair == "engine",
        ("plugins",): engine.plugins and path != "network",
        **{("build", option): True for option in sorted(lacking[path])},
    }
    for key in filter(used.get, used):
        raise BadSetting(key, f"`path: {path}` cannot do this. Remove it, or use `path: onnx`.")
