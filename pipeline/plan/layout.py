"""The stages, what each reads, and where their files live. dvc.yaml says the same to DVC."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

ALL = "all"  # the name of the one job of a stage that covers the project
STAMP = "stamp.json"


@dataclass(frozen=True)
class Stage:
    per: Literal["model", "engine", "project"]
    reads: tuple[str, ...] = ()


STAGES = {
    "save": Stage("model"),
    "reference": Stage("model", ("save",)),
    "export": Stage("model", ("save",)),
    "simplify": Stage("model", ("export", "reference")),
    "cases": Stage("engine", ("save",)),
    "precision": Stage("engine", ("reference", "simplify", "cases")),
    "build": Stage("engine", ("save", "reference", "cases", "precision")),
    "validate": Stage("engine", ("reference", "export", "simplify", "cases", "precision", "build")),
    "benchmark": Stage("engine", ("save", "reference", "cases", "build", "validate")),
    "report": Stage("project", ("validate", "benchmark")),
    "gate": Stage("project", ("report",)),
    "package": Stage("project", ("gate",)),
}
ENGINE_STAGES = [name for name, stage in STAGES.items() if stage.per == "engine"]


def whole(name: str) -> str:
    """Return the name that DVC knows a job by: `whisper` for the part `whisper/encoder`."""
    return name.partition("/")[0]


@dataclass(frozen=True)
class Layout:
    root: Path

    @property
    def artifacts(self) -> Path:
        return self.root / "artifacts"

    @property
    def keys(self) -> Path:
        return self.root / "stages"

    @property
    def dvc_files(self) -> tuple[Path, Path]:
        """The second is optional. With `plan` there, an idle run spares DVC the rewrite of a large dvc.lock."""
        return self.root / "dvc.yaml", self.root / "plan" / "dvc.yaml"

    @property
    def reports(self) -> Path:
        return self.root / "reports"

    @property
    def metrics(self) -> Path:
        return self.reports / "metrics.json"

    @property
    def generated(self) -> list[Path]:
        """Everything that the stages write. The user's own files may lie beside these."""
        outputs = (self.output(name, "") for name in STAGES)
        keys = (self.keys / name for name in STAGES)
        reports = (self.reports / name for name in ("metrics.json", "index.html", "summary.md", "plots"))
        return [*outputs, *keys, *reports, self.local, self.removed, self.stale_package]

    @property
    def stale_package(self) -> Path:
        return self.package.with_suffix(".stale")

    @property
    def package(self) -> Path:
        return self.output("package", ALL)

    @property
    def removed(self) -> Path:
        return self.artifacts / "removed"

    @property
    def local(self) -> Path:
        """Drafts, locks and caches of this checkout. Deleting them loses nothing."""
        return self.artifacts / ".local"

    def create_local(self) -> None:
        self.local.mkdir(parents=True, exist_ok=True)
        if not (ignore := self.local / ".gitignore").exists():
            ignore.write_text("*\n")

    def draft(self, job: str) -> Path:
        return self.local / "drafts" / job

    def key(self, stage: str, name: str) -> Path:
        return self.keys / stage / f"{name}.json"

    def output(self, stage: str, name: str) -> Path:
        if STAGES[stage].per == "project":
            return self.artifacts / stage
        return self.artifacts / ("engines" if stage == "build" else stage) / name
