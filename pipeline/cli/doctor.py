"""`trt-pipeline doctor`: say what this machine has, what it can do, and how to fix what is wrong."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.console import say
from pipeline.doctor import checkup, facts, rules
from pipeline.errors import SettingsError
from pipeline.runtime import trt


def run(files: Sequence[Path], full: bool, as_json: bool) -> None:
    for file in files:
        if not file.exists():
            raise SettingsError(f"{file} does not exist.")
    print("Loading each library in a process of its own, which takes a while.", file=sys.stderr, flush=True)
    found = facts.gather()
    backends = checkup.run(found, full)
    nearby = sorted([*Path().glob("*.*"), *Path().glob("models/*.*")])
    problems = [*rules.find(found, files or nearby), *checkup.problems(backends, found)]
    errors = sum(problem.severity == rules.ERROR for problem in problems)
    if as_json:
        record = {name: value for name, value in asdict(found).items() if name != "packages"}
        extra = {"cuda": rules.cuda_majors(found), "backends": backends, "problems": list(map(asdict, problems))}
        say(json.dumps({"ok": not errors, **record, **extra}, indent=2))
    else:
        say("\n".join(_machine(found)))
        for backend, able in backends.items():
            say("\n".join(_abilities(trt.TITLES[backend], able)))
        for problem in problems:
            say(f"\n{problem.severity}: {problem.what}\n  Fix: " + problem.fix.replace("\n", "\n       "))
        say(f"\n{errors} to fix." if errors else "\nNothing needs fixing.")
    sys.exit(1 if errors else 0)


def _machine(found: facts.MachineFacts) -> Iterator[str]:
    driver = found.driver
    rows = {
        "Python": f"{found.python} on {found.platform}{', a Jetson' * found.jetson}, in {found.prefix}",
        "Driver": f"{driver.get('version', 'present')}, for CUDA up to {driver.get('cuda')}" if driver else "none",
        "GPU": "; ".join(f"{g['name']} ({g['compute_capability']})" for g in driver.get("gpus", ())) or "none",
        "CUDA": " and ".join(map(str, sorted({*rules.cuda_majors(found).values()}))) or "none",
    }
    for title, library in found.libraries.items():
        state = " ".join(filter(None, (library.version or "installed", library.error and "(broken)")))
        rows[title] = state if library.installed else f"not installed{f' ({library.use})' * bool(library.use)}"
    yield from (f"{title:16}{text}" for title, text in rows.items())


def _abilities(title: str, able: Mapping[str, Any]) -> Iterator[str]:
    can = "builds and runs engines" if able["runs"] else "builds engines, and runs none" if able["builds"] else None
    yield f"\n{title} {can or 'makes no working engine'} here."
    for kind in ("precisions", "paths") if can else ():
        yield f"  {kind.title()}: {', '.join(name for name, obstacle in able[kind].items() if not obstacle)}"
        yield from (f"    not {name}: {obstacle}" for name, obstacle in able[kind].items() if obstacle)
    for name, trial in able["trials"].items():
        error = "" if trial.get("measured_error") is None else f"error {trial['measured_error']:.1e}"
        detail = trial["reason"] if trial["status"] == "unsupported" else error
        name = name.replace("products", "matmuls")  # scripts read the first as a key of --json
        yield f"  {name:30}{trial['status']:13}{detail}".rstrip()
