"""The matrix of engines by targets: live in a terminal, and in a log as a line for each job."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from pipeline.files import read_json_object
from pipeline.project.layout import Layout
from pipeline.project.planner import Plan
from pipeline.report import table
from pipeline.results import FAILED, SKIPPED
from pipeline.workflow.declarations import ALL, STEPS
from pipeline.workflow.key import Key


class ProgressTable:
    def __init__(self, plan: Plan, layout: Layout, console: Console | None = None) -> None:
        self._layout, self._console = layout, console or table.plain_console()
        self._engines = plan["report", ALL].settings.engines or {}
        self._states = dict.fromkeys(self._engines, "waiting")
        self._done, self._total = 0, sum(STEPS[stage].per != "project" for stage, _ in plan)

    def __rich__(self) -> Group:
        return Group(table.by_target(self._engines, self._states), Text(f"{self._done} of {self._total} jobs"))

    @contextmanager
    def shown(self) -> Iterator[None]:
        with Live(self, console=self._console, transient=True, vertical_overflow="crop"):
            yield

    def engines_of(self, key: Key) -> list[str]:
        if STEPS[key.stage].per == "engine":
            return [key.name]
        return [name for name, entry in self._engines.items() if entry.model == key.name]

    def _set(self, key: Key, state: str) -> None:
        self._states |= {name: state for name in self.engines_of(key) if self._states[name] != FAILED}

    def log(self, text: str) -> None:
        if text.strip():
            self._console.print(text.rstrip(), soft_wrap=True)

    def started(self, key: Key) -> None:
        self._set(key, f"{key.stage}…")

    def finished(self, key: Key, how: str | None) -> None:
        self._done += 1
        if how:
            self.log(f"[{self._done}/{self._total}] {key}: {how}.")
        if key.stage == "benchmark":
            verdict = read_json_object(self._layout.output("validate", key.name) / "verdict.json")
            self._set(key, verdict.get("status", SKIPPED))

    def failed(self, key: Key, reason: str) -> None:
        self._set(key, FAILED)
        self.log(f"{key} failed: {reason}")
