"""The flags of `convert`: its own, trtexec's and onnx2trt's. docs/commands.md says what each means here."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from pipeline.cli.flag_types import count, positive

# These steer only how trtexec times or reports an engine, or choices that TensorRT now makes by itself.
_IDLE_SWITCHES = (
    *("useCudaGraph", "noCudaGraph", "useSpinWait", "noDataTransfers", "threads", "useManagedMemory", "exposeDMA"),
    *("separateProfileRun", "dumpProfile", "dumpLayerInfo", "dumpOutput", "strictTypes"),
)
NO_EFFECT = (
    *_IDLE_SWITCHES,
    *("avgRuns", "avgTiming", "duration", "idleTime", "infStreams", "iterations", "minTiming", "percentile"),
    *("sleepTime", "streams", "warmUp", "exportTimes", "exportProfile", "exportLayerInfo", "exportOutput"),
    *("profilingVerbosity", "nvtxMode", "tacticSources", "precisionConstraints", "useProfile", "loadInputs"),
)


class _InProfile(argparse.Action):
    """Collect the shapes under the `--profile` that came before them."""

    def __call__(self, parser: Any, options: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        options.profiles = options.profiles or {}
        options.profiles.setdefault(options.profile, {})[self.dest] = value


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", type=Path, metavar="MODEL", help="the ONNX file")
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="the same")
    parser.add_argument("-o", "--saveEngine", dest="engine", type=Path, metavar="FILE", help="where the engine goes")
    parser.add_argument("-t", dest="text", type=Path, metavar="FILE", help="write the graph as text")
    for precision, note in {"fp16": "", "bf16": "", "int8": "; needs --data", "fp8": "; needs --data"}.items():
        parser.add_argument(f"--{precision}", action="store_true", help=f"convert the graph to {precision}{note}")
    parser.add_argument("--shapes", metavar="SPEC", help="fixed shapes, as in image:1x3x224x224,mask:1x128")
    for end, about in {"min": "smallest", "opt": "most common", "max": "largest"}.items():
        parser.add_argument(f"--{end}Shapes", action=_InProfile, metavar="SPEC", help=f"the profile's {about} shapes")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="the profile that the next shapes are for")
    parser.set_defaults(profiles=None)
    parser.add_argument("--shapeStep", type=count, metavar="N", help="sizes other than the batch are this far apart")
    parser.add_argument("--memPoolSize", metavar="workspace:SIZE", help="in MiB, or with K, M or G")
    parser.add_argument("--builderOptimizationLevel", type=int, choices=range(6), help="higher builds for longer")
    parser.add_argument("--maxAuxStreams", type=int, metavar="N", help="streams for parallel branches")
    parser.add_argument("--noTF32", action="store_true", help="multiply in full fp32")
    parser.add_argument("--timingCacheFile", type=Path, metavar="FILE", help="read and update TensorRT's layer timings")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="PATH",
        help="samples to check on: an .npz, an .npy, or a folder of those or of images",
    )
    parser.add_argument("--maxError", type=positive, metavar="E", help="the tolerance for each output's relative error")
    parser.add_argument("--keepFailed", action="store_true", help="save an engine that misses it too")
    parser.add_argument(
        "-b", "--maxBatch", dest="max_batch", type=count, metavar="N", help="the greatest batch, as in onnx2trt"
    )
    parser.add_argument("-w", dest="workspace_bytes", type=count, metavar="BYTES", help="the workspace, as in onnx2trt")
    parser.add_argument("-d", dest="bits", type=int, choices=[16, 32], help="the precision, as in onnx2trt")
    parser.add_argument("--workspace", metavar="SIZE", help="the older form of --memPoolSize")
    # docs/commands.md says what these mean here. The last two get the way to migrate.
    for flag in ("--best", "--stronglyTyped", "--explicitBatch", "--skipInference", "--buildOnly"):
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--uff", help=argparse.SUPPRESS)
    parser.add_argument("--deploy", "--model", dest="deploy", help=argparse.SUPPRESS)
    _add_builder_flags(parser)
    for flag in NO_EFFECT:
        parser.add_argument(
            f"--{flag}", action="store_true" if flag in _IDLE_SWITCHES else "store", help=argparse.SUPPRESS
        )


def _add_builder_flags(parser: argparse.ArgumentParser) -> None:
    for end in ("input", "output"):
        parser.add_argument(f"--{end}IOFormats", metavar="fp16:chw", help=f"the type of the float {end}s")
    parser.add_argument("--layerPrecisions", metavar="NAME:fp32", help="nodes to keep in fp32; a name may hold *")
    parser.add_argument("--layerOutputTypes", metavar="NAME:fp32", help="the same")
    parser.add_argument("--sparsity", choices=["disable", "enable"], help="use kernels for 2:4 sparse weights")
    levels = ["none", "ampere+", "sameComputeCapability"]
    parser.add_argument("--hardwareCompatibilityLevel", choices=levels, help="the other GPUs that can run it")
    parser.add_argument("--computeCapabilities", metavar="86,89", help="the GPUs that an RTX engine is for")
    parser.add_argument("--versionCompatible", "--vc", action="store_true", help="let later releases run it")
    parser.add_argument("--refit", action="store_true", help="let its weights be replaced")
    parser.add_argument("--stripWeights", action="store_true", help="leave the weights out, to be refitted on load")
    parser.add_argument("--allowWeightStreaming", action="store_true", help="let its weights stay on the host")
    parser.add_argument("--noBuilderCache", action="store_true", help="use no timing cache")
    parser.add_argument("--useDLACore", type=int, metavar="N", help="build for this DLA")
    parser.add_argument("--allowGPUFallback", action="store_true", help="run on the GPU what the DLA lacks")
    flags = "--plugins", "--staticPlugins", "--dynamicPlugins"
    parser.add_argument(*flags, action="append", default=[], metavar="FILE", help="a library of plugins")
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU's number")
