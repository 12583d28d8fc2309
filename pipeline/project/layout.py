"""Where a project's files live. dvc.yaml says the same to DVC."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

from pipeline.dependencies.memo import Memo
from pipeline.files import read_json_object
from pipeline.workflow.declarations import ALL, STEPS
from pipeline.workflow.key import Key
from pipeline.workflow.workspace import Workspace


def whole(name: str) -> str:
    """Return the name that DVC knows a job by: `whisper` for the part `whisper/encoder`."""
    return name.partition("/")[0]


@dataclass
class Layout(Workspace):
    root: Path

    @classmethod
    def of(cls, params: Path) -> Layout:
        return cls(params.absolute().parent.resolve())

    @functools.cached_property
    def memo(self) -> Memo:
        return Memo(self.root, self.local / "memo.json", self.create_local)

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
        outputs = (self.output(name, "") for name in STEPS)
        keys = (self.keys / name for name in STEPS)
        reports = (self.reports / name for name in ("metrics.json", "index.html", "summary.md", "plots"))
        return [*outputs, *keys, *reports, self.local, self.removed, self.stale_package, self.root / "dvc.lock"]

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

    def recorded(self, stage: str, name: str) -> Key | None:
        return Key.from_json(read_json_object(self.key(stage, name)))

    def output(self, stage: str, name: str) -> Path:
        if STEPS[stage].per == "project":
            return self.artifacts / stage
        return self.artifacts / ("engines" if stage == "build" else stage) / name
