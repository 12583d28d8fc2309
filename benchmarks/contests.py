"""Set up each contest, check every contender's output, and return a function that does the timing."""

from __future__ import annotations

import itertools
import random
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import clock, peers
from benchmarks.project.models import nets
from benchmarks.raw_graph import RawGraph
from pipeline.runtime import Batcher, Buckets, Engine, trt

MODELS: dict[str, tuple[Callable[[], Any], Callable[..., dict[str, Any]]]] = {
    "resnet50": (nets.resnet50, nets.images),
    "bert-base": (nets.bert, nets.tokens),
    "vit-b16": (nets.vit, nets.images),
}
_FEEDS = 4  # taken in turn, so that the host's caches do not hold the input
_STREAMED = 200
_THREADS = 32
_LENGTHS = (11, 19, 24, 37, 45, 58, 70, 83, 101, 120)
Timing = Callable[[], dict[str, Any]]


def _expected(model: Any, feed: dict[str, Any]) -> Any:
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        return model.eval().cuda()(**peers.on_gpu(feed))[0]


def torch_compile(model: str, batch: int, max_autotune: bool) -> Timing:
    build, make_feed = MODELS[model]
    module, feed = build().eval(), make_feed(batch, 0)
    compiled = peers.torch_compile(module, feed, max_autotune)
    errors = {"torch-compile": clock.checked(f"torch.compile on {model}", compiled(0), _expected(module, feed))}
    mode = "max-autotune" if max_autotune else "reduce-overhead"
    return lambda: {"mode": mode, "ms": clock.race({"torch-compile": clock.repeat(compiled)}), "errors": errors}


def against_peers(model: str, batch: int, folder: Path) -> Timing:
    build, make_feed = MODELS[model]
    feeds, engine = [make_feed(batch, seed) for seed in range(_FEEDS)], Engine.load(folder)
    manifest, profile = engine.manifest, engine.manifest.dims["batch"].opt.index(batch)
    serialized, output = (folder / manifest.file).read_bytes(), manifest.outputs[0].name
    tensors, pinned = peers.on_gpu(feeds[0]), engine.pinned_inputs(batch=batch)
    for key, array in feeds[0].items():
        pinned[key][...] = array
    raw = RawGraph(trt.load(manifest.backend), serialized, profile, feeds[0], output)
    polygraphy = peers.polygraphy(serialized, profile)
    result = torch.as_tensor(raw.output, device="cuda")
    uploads = [(tensors[key], torch.from_numpy(array).pin_memory()) for key, array in feeds[0].items()]
    downloaded = torch.empty_like(result, device="cpu").pin_memory()
    outputs = {
        "host": engine(feeds[0])[output],
        "device": engine(tensors)[output],
        "stream": list(engine.map([pinned] * 4))[-1][output],
        "polygraphy": polygraphy(feeds[0])[output],
        "raw-graph": raw(),
    }
    want = _expected(build(), feeds[0])
    errors = {who: clock.checked(f"{who} on {model}", got, want, manifest.precision) for who, got in outputs.items()}

    def measure() -> dict[str, Any]:
        times = clock.race(
            {
                "host": clock.repeat(lambda index: engine(feeds[index % _FEEDS])),
                "polygraphy": clock.repeat(lambda index: polygraphy(feeds[index % _FEEDS])),
                "device": clock.repeat(lambda _: engine(tensors)),
                "raw-graph": clock.repeat(raw),
                "upload": clock.repeat(lambda _: [to.copy_(source, non_blocking=True) for to, source in uploads]),
                "download": clock.repeat(lambda _: downloaded.copy_(result, non_blocking=True)),
            }
        )
        streamed = {"stream": lambda count: deque(engine.map(itertools.repeat(pinned, count)), maxlen=0)}
        times |= clock.race(streamed, _STREAMED if batch == 1 else _STREAMED // 4)
        times["floor"] = max(times["upload"], times["download"], times["raw-graph"])
        return {"ms": times, "errors": errors}

    return measure


def alone(model: str, batch: int, folder: Path, on_gpu: bool) -> Timing:
    """Time a variant of an engine. Its peers are those of the plain one."""
    build, make_feed = MODELS[model]
    feeds, engine = [make_feed(batch, seed) for seed in range(_FEEDS)], Engine.load(folder)
    want, measure = _expected(build(), feeds[0]), "device" if on_gpu else "host"
    feeds = list(map(peers.on_gpu, feeds)) if on_gpu else feeds
    got = engine(feeds[0])[engine.manifest.outputs[0].name]
    errors = {measure: clock.checked(engine.manifest.name, got, want, engine.manifest.precision)}
    return lambda: {"ms": clock.race({measure: clock.repeat(lambda n: engine(feeds[n % _FEEDS]))}), "errors": errors}


def concurrent(model: str, batch: int, folder: Path) -> Timing:
    """Each thread calls again as soon as it has its result. A time is that of the whole, divided by the calls."""
    build, make_feed = MODELS[model]
    feeds, engine, module = [make_feed(batch, seed) for seed in range(_THREADS)], Engine.load(folder), build()
    engine.warm_up()
    runners: dict[str, Callable[[Any], Any]] = {"concurrent": Batcher(engine), "unbatched": engine}
    pool, output = ThreadPoolExecutor(_THREADS), engine.manifest.outputs[0].name
    want = torch.cat([_expected(module, feed) for feed in feeds])
    latencies: dict[str, list[float]] = {name: [] for name in runners}
    errors = dict.fromkeys(runners, 0.0)
    results: dict[str, list[Any]] = {}

    def load(name: str) -> clock.Contender:
        def client(feed: Any, count: int) -> Any:
            for _ in range(count):
                start, result = time.perf_counter(), runners[name](feed)
                latencies[name].append(time.perf_counter() - start)
            return result[output]

        return lambda count: results.update({name: list(pool.map(client, feeds, itertools.repeat(count)))})

    def measure() -> dict[str, Any]:
        times = clock.race({name: load(name) for name in runners})
        for name in runners:
            errors[name] = clock.checked(f"{name} on {model}", np.concatenate(results[name]), want)
        counted = {name: every[_THREADS * clock.CALLS :] for name, every in latencies.items()}
        lone = clock.race({name: clock.repeat(lambda _, run=run: run(feeds[0])) for name, run in runners.items()})  # type: ignore[misc]
        return {
            "ms": {name: round(milliseconds / _THREADS, 4) for name, milliseconds in times.items()},
            "p99_ms": {name: round(float(np.percentile(own, 99)) * 1e3, 2) for name, own in counted.items()},
            "lone_ms": lone,
            "errors": errors,
        }

    return measure


def mixed_lengths(model: str, batch: int, folder: Path) -> Timing:
    """Ten sequence lengths in random order, none of them tuned."""
    feeds = [nets.tokens(batch, length, length) for length in _LENGTHS]
    order = random.Random(0).choices(feeds, k=clock.CALLS)
    runners: dict[str, Callable[[Any], Any]] = {
        "unpadded": Engine.load(folder, pad=False),
        "mixed": Engine.load(folder),
        "buckets": Buckets(Engine.load(folder, pad=False), "sequence"),
    }
    module = MODELS[model][0]()
    errors = {
        name: max(clock.checked(name, run(feed)["last_hidden_state"], _expected(module, feed)) for feed in feeds)
        for name, run in runners.items()
    }

    def stream(run: Callable[[Any], Any]) -> clock.Contender:
        return clock.repeat(lambda index: run(order[index % len(order)]))

    return lambda: {"ms": clock.race({name: stream(run) for name, run in runners.items()}), "errors": errors}
