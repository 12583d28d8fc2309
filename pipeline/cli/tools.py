"""The arguments of the commands that need no project."""

import argparse
from collections.abc import Callable
from pathlib import Path

from pipeline import registry
from pipeline.cli import convert_flags
from pipeline.cli.flag_types import count, device, numbers, positive
from pipeline.console import add_verbose_option

Add = Callable[[str, str], argparse.ArgumentParser]


def _backend(parser: argparse.ArgumentParser) -> None:
    about = "auto takes TensorRT where it is installed and usable, and else TensorRT-RTX"
    parser.add_argument("--backend", choices=[registry.AUTO, *registry.BACKENDS], default=registry.AUTO, help=about)


def add_all(add: Add) -> None:
    for define in (_doctor, _convert, _infer, _inspect, _cache):
        parser = define(add)
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        if define not in (_doctor, _cache):
            add_verbose_option(parser)


def _doctor(add: Add) -> argparse.ArgumentParser:
    parser = add("doctor", "check this machine's set-up, and say how to fix it")
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="old UFF or Caffe files to get advice on")
    parser.add_argument("--full", action="store_true", help="also try every precision and build option")
    return parser


def _cache(add: Add) -> argparse.ArgumentParser:
    parser = add("cache", "show or clear the steps and kernels that later calls reuse")
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    parser.add_argument("--engines", action="store_true", help="also clear the engines that were given no output_dir")
    return parser


def _convert(add: Add) -> argparse.ArgumentParser:
    parser = add("convert", "turn one ONNX file into a checked engine; it takes trtexec's flags")
    convert_flags.add_to(parser)
    _backend(parser)
    _add_image_options(parser)
    return parser


def _infer(add: Add) -> argparse.ArgumentParser:
    parser = add("infer", "run and time an engine")
    parser.add_argument("engine", nargs="?", type=Path, metavar="ENGINE", help="an engine's file or folder")
    parser.add_argument("--model", "--loadEngine", type=Path, metavar="ENGINE", help="the same")
    about = "an .npz or .npy file, or images; for a task, also text files, audio, or a folder (default: random input)"
    parser.add_argument("-i", "--input", nargs="+", action="extend", type=Path, default=[], metavar="FILE", help=about)
    parser.add_argument("--text", nargs="+", action="extend", default=[], help="texts or prompts, for a task")
    parser.add_argument("--maxNewTokens", type=count, metavar="N", help="the most tokens to generate")
    parser.add_argument("--language", metavar="CODE", help="that of the speech, such as en (default: detected)")
    parser.add_argument("--draw", type=Path, metavar="FILE", help="save the image with a detector's boxes on it")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="save the outputs as .npz, or a task's answers as .jsonl or .npy",
    )
    parser.add_argument("--shapes", metavar="SPEC", help="the random input's shapes, as in image:8x3x224x224")
    for letter, about in {"b": "batch", "h": "height", "w": "width", "c": "channels"}.items():
        flags = [f"--{letter}", *[f"-{letter}"] * (letter != "h")]
        parser.add_argument(*flags, type=count, metavar="N", help=f"the image input's {about}")
    parser.add_argument("--torch_mode", action="store_true", help="those sizes are in NCHW order, and not NHWC")
    _add_image_options(parser)
    parser.add_argument("--seconds", type=positive, default=0.5, help="the most time to spend on timing (default: 0.5)")
    parser.add_argument("--device", type=device, default=0, help="the GPU's number, or cpu to run the engine's graph")
    parser.add_argument("--allowFailed", action="store_true", help="run an engine that has failed validation")
    about = "trust another tool's version-compatible engine, which holds code"
    parser.add_argument("--allowHostCode", action="store_true", help=about)
    return parser


def _inspect(add: Add) -> argparse.ArgumentParser:
    parser = add("inspect", "describe an ONNX model or an engine")
    parser.add_argument("path", type=Path, metavar="PATH", help="an .onnx file, or an engine's file or folder")
    _backend(parser)
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU to try an engine on")
    about = "also try an engine that holds code, such as plugins"
    parser.add_argument("--allowHostCode", action="store_true", help=about)
    return parser


def _add_image_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--resize", choices=["stretch", "crop", "letterbox"], help="for images (default: stretch)")
    parser.add_argument("--scale", type=float, help="an image becomes (pixel * scale - mean) / std (default: 1/255)")
    for name in ("mean", "std"):
        parser.add_argument(f"--{name}", type=numbers, metavar="A,B,C", help="one value, or one for each channel")
    parser.add_argument("--bgr", action="store_true", help="give the channels in OpenCV's order")
