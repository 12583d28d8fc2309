"""Set up each contest, check every contender's output, and return a function that does the timing."""

from __future__ import annotations

import itertools
import random
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import clock, peers
from benchmarks.project.models import nets
from pipeline.runtime import Buckets, Engine, trt

MODELS: dict[str, tuple[Callable[[], Any], Callable[..., dict[str, Any]]]] = {
    "resnet50": (nets.resnet50, nets.images),
    "bert-base": (nets.bert, nets.tokens),
    "vit-b16": (nets.vit, nets.images),
}
BATCHES = (1, 32)
_FEEDS = 4  # taken in turn, so that the host's caches do not hold the input
_STREAMED = 200
_LENGTHS = (11, 19, 24, 37, 45, 58, 70, 83, 101, 120)
Timing = Callable[[], dict[str, Any]]


def _expected(model: Any, feed: dict[str, Any]) -> Any:
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        return model.cuda()(**peers.on_gpu(feed))[0]


def compile_with_torch(name: str, batch: int) -> list[Callable[[int], Any]]:
    """A model of images is compiled in both memory formats, and the faster one counts."""
    build, make_feed = MODELS[name]
    model, feed = build().eval(), make_feed(batch, 0)
    return [peers.torch_compile(model, feed, last) for last in ((True, False) if "pixel_values" in feed else (False,))]


def against_peers(name: str, folder: Path, batch: int, compiled: list[Callable[[int], Any]]) -> Timing:
    build, make_feed = MODELS[name]
    model, feeds = build().eval(), [make_feed(batch, seed) for seed in range(_FEEDS)]
    engine = Engine.load(folder)
    manifest, profile = engine.manifest, BATCHES.index(batch)
    backend, serialized, output = (
        trt.load(manifest.backend),
        (folder / manifest.file).read_bytes(),
        manifest.outputs[0].name,
    )
    tensors, pinned = peers.on_gpu(feeds[0]), engine.pinned_inputs(batch=batch)
    for key, array in feeds[0].items():
        pinned[key][...] = array
    raw = peers.RawGraph(backend, serialized, profile, feeds[0], output)
    polygraphy = peers.polygraphy(serialized, profile)
    uploads = [(tensors[key], torch.from_numpy(array).pin_memory()) for key, array in feeds[0].items()]
    downloaded = torch.empty_like(raw.output, device="cpu").pin_memory()
    want = _expected(model, feeds[0])

    def time() -> dict[str, Any]:
        formats = clock.race({str(number): clock.repeat(call) for number, call in enumerate(compiled)})
        fastest = compiled[int(min(formats, key=formats.__getitem__))]
        outputs = {
            "host": engine(feeds[0])[output],
            "device": engine(tensors)[output],
            "stream": list(engine.map([pinned] * 4))[-1][output],
            "polygraphy": polygraphy(feeds[0])[output],
            "raw-graph": raw(),
            "torch-compile": fastest(0),
        }
        errors = {who: clock.checked(f"{who} on {name}", got, want) for who, got in outputs.items()}
        times = clock.race(
            {
                "host": clock.repeat(lambda index: engine(feeds[index % _FEEDS])),
                "polygraphy": clock.repeat(lambda index: polygraphy(feeds[index % _FEEDS])),
                "device": clock.repeat(lambda _: engine(tensors)),
                "torch-compile": clock.repeat(fastest),
                "raw-graph": clock.repeat(raw),
                "upload": clock.repeat(lambda _: [to.copy_(source, non_blocking=True) for to, source in uploads]),
                "download": clock.repeat(lambda _: downloaded.copy_(raw.output, non_blocking=True)),
            }
        )
        streamed = {"stream": lambda count: deque(engine.map(itertools.repeat(pinned, count)), maxlen=0)}
        times |= clock.race(streamed, _STREAMED if batch == 1 else _STREAMED // 2)
        times["floor"] = max(times["upload"], times["download"], times["raw-graph"])
        return {"model": name, "batch": batch, "ms": times, "errors": errors, "torch_formats_ms": [*formats.values()]}

    return time


def mixed_lengths(folder: Path) -> Timing:
    """Ten sequence lengths in random order, none of them tuned."""
    feeds = [nets.tokens(1, length, length) for length in _LENGTHS]
    order = random.Random(0).choices(feeds, k=clock.CALLS)
    runners: dict[str, Callable[[Any], Any]] = {
        "no graphs": Engine.load(folder, graphs=False),
        "default": Engine.load(folder),
        "buckets": Buckets(Engine.load(folder), "sequence"),
    }
    model = nets.bert().eval()
    for name, run in runners.items():
        for feed in feeds:
            clock.checked(name, np.asarray(run(feed)["last_hidden_state"]), _expected(model, feed))

    def stream(run: Callable[[Any], Any]) -> clock.Contender:
        return clock.repeat(lambda index: run(order[index % len(order)]))

    def time() -> dict[str, Any]:
        return dict(clock.race({name: stream(run) for name, run in runners.items()}))

    return time
