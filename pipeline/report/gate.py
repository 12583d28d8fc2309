"""Decide from the engines' statuses whether a run may pass."""

from pipeline.config.release import Gate
from pipeline.console import say, warn
from pipeline.errors import PipelineError
from pipeline.report.metrics import Entries
from pipeline.results import FAILED, PASSED, SKIPPED, UNVERIFIED


def enforce(engines: Entries, gate: Gate) -> None:
    if not engines:
        raise PipelineError(f"no engine is for the target '{gate.target}', so nothing was checked. Choose another.")
    refused = (FAILED, UNVERIFIED, SKIPPED) if gate.require_gpu else (FAILED,)
    stopped = [f"\n  {name}: {e.status}: {e.reason}" for name, e in engines.items() if e.status in refused]
    if stopped:
        rule = " (`gate.require_gpu` lets only `passed` engines through)" if gate.require_gpu else ""
        raise PipelineError(f"{len(stopped)} of {len(engines)} engines do not pass{rule}:{''.join(stopped)}")
    named = {status: [n for n, e in engines.items() if e.status == status] for status in (PASSED, UNVERIFIED, SKIPPED)}
    if named[UNVERIFIED]:
        warn(f"No GPU has run {', '.join(named[UNVERIFIED])}. Run `dvc repro` on a GPU before you deploy.")
    if named[SKIPPED]:
        warn(f"This machine cannot build {', '.join(named[SKIPPED])}.")
    say("Gate: " + ", ".join(f"{len(names)} {status}" for status, names in named.items() if names) + ".")
