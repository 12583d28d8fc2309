"""Take one ONNX model through the stages in a throwaway project, for the commands that need none."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.config import params
from pipeline.errors import SettingsError
from pipeline.files import read_json, write_json
from pipeline.plan import planner
from pipeline.plan.layout import STAGES, Layout
from pipeline.stages import runner

NAME = "model"


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def run(root: Path, model: Mapping[str, Any], engine: Mapping[str, Any]) -> tuple[Path, dict[str, Any]]:
    """Return the engine's folder and its verdict. The settings are those of params.yaml, with paths from `root`."""
    file, layout = root / "params.yaml", Layout(root.resolve())
    write_json(file, {"models": {NAME: {"framework": "onnx", **model}}, "engines": {NAME: {"model": NAME, **engine}}})
    try:
        plan = planner.make(params.load(file))
        planner.write(plan, layout)
        for stage in list(STAGES)[: list(STAGES).index("validate") + 1]:
            with _silence() if stage == "cases" else contextlib.nullcontext():  # it repeats what `reference` said
                runner.run_planned(file, stage, NAME)
    except SettingsError as error:  # the user has never seen this file
        raise SettingsError(re.sub(rf"^.*params\.yaml:\d+: \w+\.{NAME}[.:] ?", "", str(error))) from error
    return layout.output("build", NAME), read_json(layout.output("validate", NAME) / "verdict.json")
