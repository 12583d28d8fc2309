"""Which trials to make on each TensorRT that loads, and what they show."""

from __future__ import annotations

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pipeline.console import progress_bar
from pipeline.doctor import probe, rules
from pipeline.doctor.facts import MachineFacts
from pipeline.runtime import trt

_TRIALS = "pipeline.doctor.trials"
TINY = "fp32 products"
OPTIONS: dict[str, Any] = {
    "workspace": "256MiB",
    "optimization_level": 0,
    "tf32": False,
    "aux_streams": 2,
    "tune": True,
    "sparsity": True,
    "architectures": None,  # this machine's
    "hardware_compatibility": "ampere_plus",
    "version_compatible": True,
    "refit": True,
    "strip_weights": True,
    "weight_streaming": True,
    "dla": True,
    "profiles": [{"batch": {"min": 1, "opt": 2, "max": 4}}],
    "timing_cache": True,
}


def _cases(facts: MachineFacts, full: bool) -> dict[str, tuple[str, dict[str, Any]]]:
    """Repair is off, as it would hide a precision that is wrong."""
    cases: dict[str, tuple[str, dict[str, Any]]] = {
        f"{precision} {model}": (model, {"precision": precision, "repair": False})
        for precision in ("fp32", "fp16", "bf16", "int8", "fp8")
        for model in ("products", "convolutions")
    }
    own = next((gpu["compute_capability"] for gpu in facts.driver.get("gpus", ())), "8.9")
    for option, value in OPTIONS.items():
        build = {option: own if value is None else value}
        for_dla = {"precision": "fp16", "dims": {"batch": 8}} if option == "dla" else {}
        cases[f"build.{option}"] = "convolutions", {"build": build, **for_dla}
    return cases if full else {TINY: cases[TINY]}


def run(facts: MachineFacts, full: bool) -> dict[str, dict[str, Any]]:
    """Return each backend's `trials`, and why each of its `precisions` and `paths` is out of reach, or None."""
    usable = [name for name, title in trt.TITLES.items() if facts.libraries[title].works]
    work = [(backend, name, *case) for backend in usable for name, case in _cases(facts, full).items()]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool, progress_bar(hidden=not full) as bar:
        asked = {backend: pool.submit(probe.ask, _TRIALS, "abilities", backend, str(Path.cwd())) for backend in usable}
        answers = list(bar.track(pool.map(lambda item: _attempt(*item), work), len(work), description="Trying engines"))
    found = {backend: {"precisions": {}, "paths": {}, **asked[backend].result(), "trials": {}} for backend in usable}
    for (backend, name, *_), answer in zip(work, answers, strict=True):
        found[backend]["trials"][name] = answer
    for able in found.values():
        if not facts.libraries["ModelOpt"].works:
            able["precisions"] |= dict.fromkeys(("int8", "fp8"), "ModelOpt does not load")
        status = able["trials"][TINY]["status"]
        able |= {"builds": status in ("passed", "unverified"), "runs": status == "passed"}
    return found


def _attempt(backend: str, name: str, model: str, settings: dict[str, Any]) -> dict[str, Any]:
    answer = probe.ask(_TRIALS, "attempt", model, json.dumps({"backend": backend, **settings}))
    return {"status": "failed", "reason": answer["error"]} if "error" in answer else answer


def problems(found: dict[str, dict[str, Any]], facts: MachineFacts) -> list[rules.Problem]:
    """A flavour that fails is only a warning where the other one works."""
    listed = []
    for backend, able in found.items():
        title, others = trt.TITLES[backend], any(other["builds"] for other in found.values())
        for name, trial in able["trials"].items():
            if name == TINY and not able["builds"]:
                reason, advice, fix = trial["reason"].partition(" Install TensorRT (")  # a refused GPU brings its own
                fix = (advice + fix).strip() or rules.remedy(reason, facts.libraries[title].package, facts)
                if trial["status"] == "unsupported" and not facts.driver.get("gpus"):
                    fix = f"Use a machine with a GPU, or {trt.install_command('rtx')}"
                listed.append(
                    rules.Problem(
                        rules.WARNING if others else rules.ERROR, f"{title} makes no working engine: {reason}", fix
                    )
                )
            elif trial["status"] == "failed" and able["builds"]:
                fix = "Leave that setting out on this GPU, or try another release of TensorRT."
                listed.append(rules.Problem(rules.ERROR, f"{title} fails with {name}: {trial['reason']}", fix))
    return listed
