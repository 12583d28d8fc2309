"""Build each model with default settings, race it against its peers in fp16, and write benchmarks/jobs.json.

python -m benchmarks.jobs --stsb FOLDER --photos FOLDER --speech FOLDER [MODEL...]

The data is in these repositories on GitHub:
  --stsb    PhilipMay/stsb-multi-mt, data
  --photos  EliSchwartz/imagenet-sample-images
  --speech  SYSTRAN/faster-whisper, the recordings in tests/data

Run examples/yolo/train.py first. Models are built side by side, and then timed one at a time.
"""

from __future__ import annotations

import argparse
import functools
import json
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import pipeline
from benchmarks.jobs import full_tensorrt
from pipeline import tasks
from pipeline.files import cache_folder, read_json_object, write_json
from pipeline.runtime import cuda

RESULTS = Path(__file__).parents[1] / "jobs.json"
_MODELS = ("minilm", "mpnet", "reranker", "resnet50", "yolo", "distilgpt2", "whisper")
_VERSIONS = ("torch", "torchvision", "transformers", "sentence-transformers", "ultralytics", "faster-whisper")
_CODEC = "from nvidia import nvimgcodec"
_SOUND = "import soundfile, soxr"


class Model(NamedTuple):
    source: str
    samples: list[Any]
    jobs: Callable[[], list[Any]]
    settings: Mapping[str, Any] = {}
    imports: str = ""  # what `load` imports that takes seconds


def _model(name: str, options: argparse.Namespace, scratch: Path) -> Model:
    if name in ("resnet50", "yolo"):
        from benchmarks.jobs import photos

        files = photos.files(options.photos)
        if name == "resnet50":
            return Model(
                f"hf://{photos.RESNET}",
                files[::32],
                functools.partial(photos.classification, photos.RESNET, files),
                imports=_CODEC,
            )
        files, path = photos.scenes(files, scratch / "scenes"), str(options.yolo)
        return Model(path, files[:32], functools.partial(photos.detection, path, files), photos.YOLO_SETTINGS, _CODEC)
    from benchmarks.jobs import decoders, texts

    corpus = texts.Corpus(options.stsb)
    if name == "distilgpt2":
        jobs = functools.partial(decoders.generation, decoders.GPT, corpus.sentences)
        return Model(f"hf://{decoders.GPT}", decoders.prompts(corpus.passages)[:4], jobs)
    if name == "whisper":
        files = decoders.clips(options.speech, scratch / "clips")
        jobs = functools.partial(decoders.transcription, decoders.WHISPER, files)
        return Model(f"hf://{decoders.WHISPER}", sorted(options.speech.iterdir()), jobs, imports=_SOUND)
    hub = {"minilm": texts.MINILM, "mpnet": texts.MPNET, "reranker": texts.RERANKER}[name]
    jobs = functools.partial(texts.reranking if name == "reranker" else texts.embedding, hub, corpus)
    return Model(f"hf://{hub}", corpus.samples(hub), jobs)


def _build(name: str, options: argparse.Namespace) -> None:
    model, start = _model(name, options, options.work / "samples"), time.monotonic()
    result = pipeline.optimize(
        model.source, model.samples, precision="fp16", output_dir=options.work / name, **model.settings
    )
    print(f"{name}: {result.status} in {time.monotonic() - start:.0f} s. {result.reason}", flush=True)


def _build_on_tensorrt(options: argparse.Namespace) -> None:
    model = _model("minilm", options, options.work / "samples")
    full_tensorrt.build(options.tensorrt, model.source, model.samples, options.work / "tensorrt")


def _on_tensorrt(job: Any, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Return the rows of `embed-sentences` again, for the engine of full TensorRT."""
    from benchmarks.jobs.texts import Corpus

    own, vectors = full_tensorrt.timed(options.tensorrt, Corpus(options.stsb).sentences, options.work / "tensorrt")
    return [
        {
            **{key: row[key] for key in ("peer", "theirs", "peer_batch")},
            **own,
            "job": f"{job.name}-tensorrt",
            "ratio": round(own["ours"] / row["theirs"], 2),
            "share_of_limit": None,
            "answers": job.check(vectors, job.peers[row["peer"]][row["peer_batch"]]()),
        }
        for row in read_json_object(RESULTS)["jobs"]
        if row["job"] == job.name
    ]


def _race(name: str, options: argparse.Namespace, ready: Any, turn: Any) -> None:
    """Let the peers compile, wait until nothing else is running, and time the model's jobs."""
    from benchmarks.jobs import contest

    try:
        model = _model(name, options, options.work / "races")
        jobs = model.jobs()
        for job, peer in [(own, name) for own in jobs for name in own.peers]:
            try:
                for call in job.peers[peer].values():
                    call()
            except Exception:  # the other races go on
                traceback.print_exc()
                options.failures.value += 1
                del job.peers[peer]
    finally:
        ready.wait()
    with turn:
        print(f"{name}: racing.", flush=True)
        first = str(model.samples[0]) if isinstance(model.samples[0], Path) else model.samples[0]
        start = contest.start_seconds(options.work / name, first, model.imports)
        with tasks.load(options.work / name, require_passed=True) as task:
            for job in jobs:
                _save([{**row, "start_s": start} for row in contest.rows(job, task)], task, options)
            if name == "minilm" and options.tensorrt:
                _save(_on_tensorrt(jobs[0], options), task, options)


def _save(rows: list[dict[str, Any]], task: Any, options: argparse.Namespace) -> None:
    options.failures.value += sum(not row["answers"]["agree"] for row in rows)
    save(rows, task.engines[0].manifest.toolchain)


def save(rows: list[dict[str, Any]], toolchain: Mapping[str, str]) -> None:
    versions = {name: own.version for name in _VERSIONS for own in metadata.distributions(name=name)}
    about = {"gpu": cuda.describe().name, "cores": os.cpu_count(), **toolchain, **versions}
    others = [row for row in read_json_object(RESULTS).get("jobs", ()) if row["job"] != rows[0]["job"]]
    write_json(RESULTS, {"machine": about, "jobs": sorted([*others, *rows], key=lambda row: row["job"])})
    print(*map(json.dumps, rows), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=_MODELS, metavar="MODEL", help=", ".join(_MODELS))
    for name in ("stsb", "photos", "speech"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--yolo", type=Path, default=Path("examples/yolo/models/shapes.pt"))
    parser.add_argument("--tensorrt", metavar="PYTHON", help="an interpreter with full TensorRT, for one more job")
    parser.add_argument("--work", type=Path, default=cache_folder() / "benchmarks", help="for the engines")
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    options.failures, ready, turn = spawn.Value("i"), spawn.Barrier(len(options.models) + 1), spawn.Lock()
    builds = [spawn.Process(target=_build, args=(name, options)) for name in options.models]
    builds += [spawn.Process(target=_build_on_tensorrt, args=(options,))] * bool(options.tensorrt)
    races = [spawn.Process(target=_race, args=(name, options, ready, turn)) for name in options.models]
    for process in (*builds, *races):
        process.start()
    for process in builds:
        process.join()
    ready.wait()
    for process in races:
        process.join()
    raise SystemExit(bool(options.failures.value or any(process.exitcode for process in (*builds, *races))))
