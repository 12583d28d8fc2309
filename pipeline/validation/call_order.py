"""An engine has state: its contexts, kernels and CUDA graphs. So its results can depend on earlier calls."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from pipeline.checks.comparator import Comparator, attempt
from pipeline.checks.findings import Findings
from pipeline.data import batches
from pipeline.data.batches import SAMPLES
from pipeline.runtime import Engine
from pipeline.runtime.context_pool import CAPTURE_AFTER


def check(folder: Path, warm: Engine, comparator: Comparator, findings: Findings) -> None:
    """Run the range's shapes on a fresh engine from the largest down, each until it has a CUDA graph.

    `warm` has met them from the smallest up. This closes it first, so that memory need hold only one.
    """
    reference = comparator.reference
    ends = [number for number, entry in enumerate(reference.facts.batches) if entry["role"] != SAMPLES]
    chosen = sorted(
        reference.only(ends or [0]).batches(), key=lambda batch: -sum(a.size for a in batch.inputs.values())
    )
    before = [attempt(warm, batch.inputs, batches.describe(batch, reference.interface), findings) for batch in chosen]
    warm.close()
    with Engine.load(folder, allow_failed=True) as fresh:
        for batch, earlier in zip(chosen, before, strict=True):
            shape = batches.describe(batch, reference.interface)
            for calls, when in (
                (1, "when the largest shape is run first"),
                (CAPTURE_AFTER, "once it has a CUDA graph"),
            ):
                for _ in range(calls):
                    outputs = attempt(fresh, batch.inputs, f"{shape}, {when}", findings)
                if outputs is None or earlier is None:
                    return
                comparator.check(outputs, batch, f"{shape}, {when}", findings)
                where, same = f"{shape}, {when}, against its earlier result", Findings()
                comparator.check_same(outputs, replace(batch, outputs=earlier), where, same)
                if same.problems and not findings.problems:
                    findings.fail(("", "order"), f"its results depend on the calls before: {same.problems[0]}")
