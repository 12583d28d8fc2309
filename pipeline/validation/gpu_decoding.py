"""The GPU's JPEG decoder rounds unlike Pillow, so a task uses it only where the engine passes on its pixels too."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.checks.comparator import Comparator
from pipeline.checks.measures import rounded
from pipeline.data import gpu_images
from pipeline.errors import PipelineError
from pipeline.results import DecodingResult
from pipeline.runtime import Engine
from pipeline.runtime.manifest import Array, Arrays


def check(engine: Engine, files: Sequence[Path], comparator: Comparator) -> DecodingResult | None:
    """Run the whole comparison again, with each image of a batch taken from its file by the served route."""
    if not (files and engine.device and gpu_images.is_installed() and gpu_images.fits(engine.manifest)):
        return None
    name = engine.manifest.inputs[0].name
    marks = [_mark(row) for batch in comparator.reference.sample_batches() for row in batch.inputs[name][: batch.rows]]
    file_of = dict(zip(marks, files, strict=True))
    with ThreadPoolExecutor() as cores:
        try:
            decoders = gpu_images.Decoders(engine.device, engine.manifest, cores, 1)
        except (PipelineError, RuntimeError) as error:
            return DecodingResult(error=None, by_default=False, reason=f"the decoder does not start ({error})")

        def run(feed: Arrays) -> Arrays:
            with decoders.prepared([file_of[_mark(row)] for row in feed[name]]) as (batch, sizes):
                return engine.run_all([{name: batch.rows(0, len(sizes))}])[0]

        findings = comparator(run)
    if not decoders.has_decoded:
        return None
    reason = "; ".join(findings.problems) or None
    return DecodingResult(error=rounded(findings.error), by_default=not reason, reason=reason)


def _mark(row: Array) -> bytes:
    return hashlib.sha256(row.tobytes()).digest()
