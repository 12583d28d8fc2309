"""Take trained hub models to fp16 engines with default settings, and record the results in benchmarks/trained.json.

python -m benchmarks.trained --stsb FOLDER --sst2 FOLDER --photos FOLDER --speech FOLDER [--jobs N] [MODEL...]

`--sst2` is data/SST2 of clairett/pytorch-sentiment-classification on GitHub. `python -m benchmarks.jobs --help` names
the other data. A MODEL is any part of a name. Other models' rows stay as they are.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np
import torch

import pipeline
from benchmarks.trained import cases
from pipeline import tasks
from pipeline.api.request import of_address
from pipeline.config.model import SourceSettings
from pipeline.data import raw
from pipeline.data.interface import Interface
from pipeline.files import cache_folder, read_json, read_json_object, write_json
from pipeline.runtime.engine import Where
from pipeline.runtime.manifest import Manifest
from pipeline.tasks import own_call, pretrained
from pipeline.tasks.processors import Pretrained
from pipeline.tasks.serving import folders_of

RESULTS = Path(__file__).parents[1] / "trained.json"
_IN_A_PROJECT = (cases.SST2, cases.DINOV2, cases.DETR)
Row = dict[str, Any]


def device() -> Where:
    return 0 if torch.cuda.is_available() else "cpu"


def _agreement(result: pipeline.Result, source: SourceSettings, samples: Sequence[Any]) -> float:
    """Return the share of the answers that are the library's, in fp32 on the CPU."""
    manifest = Manifest.load(folders_of(result.folder)[-1])
    if not source.task:
        return _same_tokens(result, source, samples)
    interface = Interface(manifest.inputs, None, None, dict(manifest.dims), {}, False, task=dict(manifest.task))
    theirs = tasks.named(source.task).library_call(source, interface, on_gpu=False).answers(samples)
    with tasks.load(result.folder, device(), allow_failed=True) as task:
        ours = task.predict(samples, max_new_tokens=own_call.new_tokens(interface))
    return float(np.mean(list(map(cases.are_same, ours, theirs))))


def _same_tokens(result: pipeline.Result, source: SourceSettings, samples: Sequence[Any]) -> float:
    """With no task, the answers are the most likely token at each place."""
    model, found, same = pretrained.weights(source), Pretrained.of(source), []
    with result.load(device(), allow_failed=True) as engine, torch.no_grad():
        for sample in samples:
            feed = found.features(sample) if isinstance(sample, Path) else found.tokenizer(sample, return_tensors="np")
            feed = {tensor.name: feed[tensor.name] for tensor in engine.manifest.inputs}
            theirs = model(**{name: torch.from_numpy(array) for name, array in feed.items()}).logits.numpy()
            same += (engine(feed)["logits"].argmax(-1) == theirs.argmax(-1)).ravel().tolist()
    return float(np.mean(same))


def _optimized(model: str, options: argparse.Namespace) -> Row:
    (samples, others), address, start = cases.samples(model, options), f"hf://{model}", time.monotonic()
    result = pipeline.optimize(address, samples, precision="fp16", output_dir=options.work / model)
    seconds, parts = time.monotonic() - start, [read_json(own / "verdict.json") for own in folders_of(result.folder)]
    task = Manifest.load(folders_of(result.folder)[-1]).task.get("name")
    part = "decoder" if len(parts) > 1 else None
    source = SourceSettings.model_validate({**of_address(address, {}), "source": address, "task": task, "part": part})
    return {
        "task": task,
        **result.verdict.model_dump(include={"status", "error", "gpu", "toolchain"}),
        "reason": result.reason if result.status == "failed" else None,
        "share": min(part["low_precision_share"] for part in parts),
        "repaired_nodes": sum(part["repair"]["lifted_nodes"] for part in parts),
        "agreement": round(_agreement(result, source, others), 4),
        "seconds": round(seconds),
        "side_by_side": options.jobs,
    }


def _reproduced(model: str, options: argparse.Namespace) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        samples, root = cases.samples(model, options)[0], Path(scratch)
        raw.write(samples, root / "samples", raw.kind_of(samples))
        init = ("pipeline", "init", ".", "--from", f"hf://{model}", "--data", "samples")
        for command in (init, ("dvc", "repro", "--quiet", "report")):
            subprocess.run([sys.executable, "-m", *command], cwd=root, check=True)
        (entry,) = read_json(root / "reports/metrics.json")["engines"].values()
        return {"dvc_repro": entry["status"]}


def apart(work: Callable[..., Row], *arguments: Any) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def parser_of(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[""], metavar="MODEL")
    for name in ("stsb", "sst2", "photos", "speech"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=cache_folder() / "benchmarks", help="for the engines")
    return parser


def main() -> None:
    (parser := parser_of(__doc__)).add_argument("--jobs", type=int, default=1, help="models that are built at once")
    options, failures = parser.parse_args(), 0
    models = list(dict.fromkeys(model for part in options.models for model in cases.MODELS if part in model))
    work = [(_reproduced, model) for model in models if model in _IN_A_PROJECT] + [(_optimized, m) for m in models]
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.jobs) as pool:
        os.environ.setdefault("TRT_PIPELINE_CACHE", cache)  # so that no step is reused
        names = {pool.submit(apart, function, model, options): model for function, model in work}
        for job in as_completed(names):
            print(f"{names[job]}: {job.exception() or job.result()}", flush=True)
            failures += bool(job.exception()) or "failed" in job.result().values()
            if not job.exception():
                rows = read_json_object(RESULTS)
                rows[names[job]] = rows.get(names[job], {}) | job.result()
                write_json(RESULTS, {name: rows[name] for name in cases.MODELS if name in rows})
    raise SystemExit(bool(failures))
