"""The arguments of the commands that need no project."""

import argparse
from collections.abc import Callable
from pathlib import Path

from pipeline import registry
from pipeline.console import add_verbose_option

Add = Callable[[str, str], argparse.ArgumentParser]


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not '{text}'")
    return int(text)


def _positive(text: str) -> float:
    values = _numbers(text)
    if len(values) > 1 or not 0 < values[0] < float("inf"):
        raise argparse.ArgumentTypeError(f"expected a number above 0, not '{text}'")
    return values[0]


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers with commas between, not '{text}'") from None


def _backend(parser: argparse.ArgumentParser) -> None:
    about = "auto takes TensorRT where it is installed and usable, and else TensorRT-RTX"
    parser.add_argument("--backend", choices=[registry.AUTO, *registry.BACKENDS], default=registry.AUTO, help=about)


def add_all(add: Add) -> None:
    for define in (_doctor, _convert, _infer, _inspect):
        parser = define(add)
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        if define is not _doctor:
            add_verbose_option(parser)


def _doctor(add: Add) -> argparse.ArgumentParser:
    parser = add("doctor", "check this machine's set-up, and say how to fix it")
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="old UFF or Caffe files to get advice on")
    parser.add_argument("--full", action="store_true", help="also try every precision and build option")
    return parser


def _convert(add: Add) -> argparse.ArgumentParser:
    parser = add("convert", "turn one ONNX file into a checked engine; it takes trtexec's flags")
    parser.add_argument("model", nargs="?", type=Path, metavar="MODEL", help="the ONNX file")
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="the same")
    parser.add_argument("-o", "--saveEngine", dest="engine", type=Path, metavar="FILE", help="where the engine goes")
    parser.add_argument("-t", dest="text", type=Path, metavar="FILE", help="write the graph as text")
    for precision, note in {"fp16": "", "bf16": "", "int8": "; needs --data", "fp8": "; needs --data"}.items():
        parser.add_argument(f"--{precision}", action="store_true", help=f"convert the graph to {precision}{note}")
    parser.add_argument("--shapes", metavar="SPEC", help="fixed shapes, as in image:1x3x224x224,mask:1x128")
    for end, about in {"min": "smallest", "opt": "most common", "max": "largest"}.items():
        parser.add_argument(f"--{end}Shapes", metavar="SPEC", help=f"the optimization profile's {about} shapes")
    parser.add_argument("--memPoolSize", metavar="workspace:SIZE", help="in MiB, or with K, M or G")
    parser.add_argument("--builderOptimizationLevel", type=int, choices=range(6), help="higher builds for longer")
    parser.add_argument("--maxAuxStreams", type=int, metavar="N", help="streams for parallel branches")
    parser.add_argument("--noTF32", action="store_true", help="multiply in full fp32")
    parser.add_argument("--timingCacheFile", type=Path, metavar="FILE", help="read and update TensorRT's layer timings")
    parser.add_argument("--data", type=Path, metavar="PATH", help="samples to check on: an .npz, an .npy or a folder")
    parser.add_argument(
        "--maxError", type=_positive, metavar="E", help="the tolerance for each output's relative error"
    )
    parser.add_argument("--keepFailed", action="store_true", help="save an engine that misses it too")
    _backend(parser)
    parser.add_argument("-b", dest="max_batch", type=count, metavar="N", help="the greatest batch, as in onnx2trt")
    parser.add_argument("-w", dest="workspace_bytes", type=count, metavar="BYTES", help="the workspace, as in onnx2trt")
    parser.add_argument("-d", dest="bits", type=int, choices=[16, 32], help="the precision, as in onnx2trt")
    parser.add_argument("--workspace", type=count, metavar="MIB", help="the older form of --memPoolSize")
    # docs/commands.md says what these mean here. The last two get the way to migrate.
    for flag in ("--best", "--stronglyTyped", "--explicitBatch", "--skipInference", "--buildOnly"):
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--uff", help=argparse.SUPPRESS)
    parser.add_argument("--deploy", "--model", dest="deploy", help=argparse.SUPPRESS)
    return parser


def _infer(add: Add) -> argparse.ArgumentParser:
    parser = add("infer", "run and time an engine")
    parser.add_argument("engine", nargs="?", type=Path, metavar="ENGINE", help="an engine's file or folder")
    parser.add_argument("--model", "--loadEngine", type=Path, metavar="ENGINE", help="the same")
    about = "an .npz or .npy file, or images (default: random input)"
    parser.add_argument("-i", "--input", nargs="+", action="extend", type=Path, default=[], metavar="FILE", help=about)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the outputs in an .npz file")
    parser.add_argument("--shapes", metavar="SPEC", help="the random input's shapes, as in image:8x3x224x224")
    for letter, about in {"b": "batch", "h": "height", "w": "width", "c": "channels"}.items():
        flags = [f"--{letter}", *[f"-{letter}"] * (letter != "h")]
        parser.add_argument(*flags, type=count, metavar="N", help=f"the image input's {about}")
    parser.add_argument("--torch_mode", action="store_true", help="those sizes are in NCHW order, and not NHWC")
    parser.add_argument("--resize", choices=["stretch", "crop", "letterbox"], default="stretch", help="for images")
    parser.add_argument("--scale", type=float, help="an image becomes (pixel * scale - mean) / std (default: 1/255)")
    for name in ("mean", "std"):
        parser.add_argument(f"--{name}", type=_numbers, metavar="A,B,C", help="one value, or one for each channel")
    parser.add_argument("--bgr", action="store_true", help="give the channels in OpenCV's order")
    parser.add_argument(
        "--seconds", type=_positive, default=0.5, help="the most time to spend on timing (default: 0.5)"
    )
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU's number")
    _add_host_code_option(parser)
    return parser


def _inspect(add: Add) -> argparse.ArgumentParser:
    parser = add("inspect", "describe an ONNX model or an engine")
    parser.add_argument("path", type=Path, metavar="PATH", help="an .onnx file, or an engine's file or folder")
    _backend(parser)
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU to try an engine on")
    _add_host_code_option(parser)
    return parser


def _add_host_code_option(parser: argparse.ArgumentParser) -> None:
    about = "trust another tool's version-compatible engine, which holds code"
    parser.add_argument("--allowHostCode", action="store_true", help=about)
