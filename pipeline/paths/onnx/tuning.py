"""Time candidate engines on the GPU, and keep the fastest one that passes."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.checks.comparator import Comparator
from pipeline.config.build import Build
from pipeline.console import say
from pipeline.errors import PipelineError
from pipeline.graph import files
from pipeline.graph.rewrites import stem, transformer
from pipeline.graph.rewrites.base import Rewrite
from pipeline.results import BuildResult, TuningTrial
from pipeline.runtime import Engine, Manifest
from pipeline.speed import benchmark

Make = Callable[[Path, Build, Path], BuildResult]  # builds a graph, with options, into a folder
_LEAST_GAIN = 0.02  # less than this is within the noise of the timing
_ROUNDS, _RUNS = 150, 1  # the best of many short rounds is one that no other program has interrupted


@dataclass(frozen=True)
class Candidate:
    name: str
    rewrite: Rewrite | None = None
    options: dict[str, Any] = field(default_factory=dict)


CANDIDATES = (
    Candidate("first convolution's stride folded into its channels", stem.SpaceToDepth()),
    Candidate("first convolution's channels padded to 8", stem.PadChannels()),
    Candidate("queries, keys and values from one matmul", transformer.FuseQkv()),
    Candidate("GELU with a sigmoid", transformer.GeluWithSigmoid()),
    Candidate("GELU with a tanh", transformer.GeluWithTanh()),
    Candidate("optimization level 5", options={"optimization_level": 5}),
    Candidate("no auxiliary streams", options={"aux_streams": 0}),
    Candidate("4 auxiliary streams", options={"aux_streams": 4}),
)


def tune(make: Make, graph: Path, options: Build, comparator: Comparator, output: Path) -> BuildResult:
    """Try each candidate on top of those kept so far. Leave the best engine in `output`."""
    stated = {name for name, value in options if value is not None}
    result = make(graph, options, output)
    with Engine.load(output, cache=False) as engine:
        best = _milliseconds(engine, comparator)
    trials = [_trial("as built", best, "kept")]
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        for number, candidate in enumerate(CANDIDATES):
            (folder := Path(scratch, str(number))).mkdir()
            if candidate.rewrite and options.refit:  # a rewrite makes new weights, which no other graph would fit
                continue
            changed = _rewritten(graph, candidate, Path(scratch, f"{number}.onnx"))
            if changed is None or candidate.options.keys() & stated:
                continue
            chosen = options.model_copy(update=candidate.options)
            try:
                make(changed, chosen, folder)
                time, outcome = _try(folder, output, best, comparator)
            except PipelineError as error:
                time, outcome = None, f"refused: {error}"
            trials.append(_trial(candidate.name, time, outcome))
            if time and outcome == "kept":
                graph, options, best = changed, chosen, time
                shutil.copytree(folder, output, dirs_exist_ok=True)
            shutil.rmtree(folder)
    return result.model_copy(update={"tuning": trials})


def _rewritten(graph: Path, candidate: Candidate, target: Path) -> Path | None:
    """Return the candidate's graph, or None where it does not apply to this model."""
    if candidate.rewrite is None:
        return graph
    if not candidate.rewrite(model := files.load(graph)).modified:
        return None
    files.save(model, target)
    return target


def _try(folder: Path, kept: Path, best: float, comparator: Comparator) -> tuple[float | None, str]:
    if Manifest.load(folder).hashes["engine"] == Manifest.load(kept).hashes["engine"]:
        return None, "the same engine"
    with Engine.load(folder, cache=False) as engine:
        time = _milliseconds(engine, comparator)
        if time > best * (1 - _LEAST_GAIN):
            return time, "no faster"
        problems = comparator(engine).problems
    return time, f"fails: {problems[0]}" if problems else "kept"


def _milliseconds(engine: Engine, comparator: Comparator) -> float:
    """Return the geometric mean over the tuned shapes, so that each counts alike."""
    feeds = benchmark.tuned_batches(comparator.reference).values()
    times = [min(engine.device_time(batch.inputs, _RUNS) for _ in range(_ROUNDS)) for batch in feeds]
    return float(math.prod(times) ** (1 / len(times)))


def _trial(name: str, milliseconds: float | None, outcome: str) -> TuningTrial:
    say(f"  {name}: {f'{milliseconds:.3f} ms, ' if milliseconds else ''}{outcome}")
    return TuningTrial(candidate=name, device_ms=milliseconds and round(milliseconds, 4), outcome=outcome)
