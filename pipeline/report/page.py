"""`reports/index.html`: one file, with no script and nothing to fetch. Jinja escapes every value."""

from __future__ import annotations

from pathlib import Path

import jinja2

from pipeline.report import charts, comparison, matrix, wording
from pipeline.report.metrics import Entries
from pipeline.results import Baseline, EngineMetrics

_STAGES = ("export", "simplify", "precision", "engine")


def render(
    template: Path, engines: Entries, stale: bool, baseline: Baseline | None = None, refusal: str | None = None
) -> str:
    models: dict[str, dict[str, EngineMetrics]] = {}
    for name, entry in engines.items():
        models.setdefault(entry.model, {})[name] = entry
    errors = [e for entry in engines.values() for e in (entry.error, wording.limit(entry)) if e is not None]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    return environment.from_string(template.read_text(encoding="utf-8")).render(
        engines=engines,
        models=models,
        stale=stale,
        refusal=refusal,
        baseline=baseline,
        changes=comparison.compare(engines, baseline),
        change_columns=comparison.HEAD,
        matrix=matrix.arrange(engines) if matrix.has_targets(engines) else None,
        stages=_STAGES,
        scale=charts.Decades(errors),
        charts=charts,
        say=wording,
    )
