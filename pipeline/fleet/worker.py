"""What runs on a worker. In a cluster it shares no disk with anyone: each job gets a fresh copy of what it reads."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pipeline.dependencies.memo import Memo
from pipeline.files import read_json_object
from pipeline.fleet import file_bundle, watchdog
from pipeline.fleet.file_bundle import FileBundle
from pipeline.workflow import host
from pipeline.workflow.traced import COPY_ROOT


class Killed(Exception):
    """The stage's process was killed from outside, so another try may succeed."""


@dataclass(frozen=True)
class JobRequest:
    """Paths start at the folder that the bundles were packed from."""

    commands: tuple[str, ...]
    project: str
    repository: str
    output: str
    key: str
    python_path: tuple[str, ...]
    environment: Mapping[str, str | None]  # None unsets a variable
    in_place: str | None  # that folder itself, for a Ray on this machine alone


@dataclass(frozen=True)
class JobReply:
    log: str
    output: FileBundle | None  # None where the stage failed
    traced: dict[str, str | None]  # what the job read, or looked for


def describe() -> host.Description:
    with tempfile.TemporaryDirectory() as scratch:
        return host.describe(Memo(Path(scratch)))


def run(request: JobRequest, *inputs: FileBundle) -> JobReply:
    with tempfile.TemporaryDirectory(prefix="trt-pipeline-") as scratch:
        base, log = Path(request.in_place or Path(scratch).resolve()), ""
        if not request.in_place:
            (base / request.repository / ".git").mkdir(parents=True)  # imports start from the top of a repository
        for bundle in inputs:
            file_bundle.unpack(bundle, base)
        for command in request.commands:
            status, text = _call(command, Path(scratch), base / request.project, _environment(request, base))
            log += text.replace(f"{base / request.project}{os.sep}", "")
            if status < 0 or status == watchdog.KILLED:
                raise Killed("its process was killed each time, perhaps for want of memory")
            if status:
                crash = "" if "error: " in log else f"error: its process ended with code {status}."
                return JobReply(log + crash, None, _traced(base / request.key))
        output = {} if request.in_place else file_bundle.pack(base / request.output, [base / request.output])
        return JobReply(log, output, _traced(base / request.key))


def _traced(key: Path) -> dict[str, str | None]:
    return dict(read_json_object(key).get("traced", {}))


def _environment(request: JobRequest, base: Path) -> dict[str, str]:
    given = {**os.environ, **request.environment, "PYTHONUTF8": "1", COPY_ROOT: None if request.in_place else str(base)}
    environment = {name: value for name, value in given.items() if value is not None}
    first = {"PATH": [Path(sys.executable).parent], "PYTHONPATH": [base / path for path in request.python_path]}
    for name, folders in first.items():
        environment[name] = os.pathsep.join(filter(None, [*map(str, folders), environment.get(name)]))
    return environment


def _call(command: str, scratch: Path, folder: Path, environment: dict[str, str]) -> tuple[int, str]:
    guarded = [sys.executable, "-m", watchdog.__name__, str(scratch), command]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        guarded, cwd=folder, env=environment, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout
        text = process.stdout.read().decode(errors="replace")
        return process.wait(), text
