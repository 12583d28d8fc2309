"""Give an engine its status: on a GPU by running it, and otherwise by running its graph on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from pipeline.checks import graphs, timing
from pipeline.checks.judge import Findings, Judge
from pipeline.checks.measures import rounded
from pipeline.errors import EngineError
from pipeline.files import hash_file
from pipeline.graph import cpu
from pipeline.runtime import Engine, compatibility
from pipeline.runtime.manifest import Manifest


@dataclass(frozen=True)
class Verdict:
    status: str
    reason: str
    checked_on: str | None = None  # gpu or cpu
    first_difference: str | None = None
    findings: Findings | None = None

    def to_json(self) -> dict[str, object]:
        found = self.findings or Findings()
        return {
            "status": self.status,
            "reason": self.reason,
            "error": rounded(found.error),
            "checked_on": self.checked_on,
            "ran": self.findings is not None and not found.crash,
            "first_difference": self.first_difference,
            "accuracy": found.accuracy,
            "source_accuracy": found.source_accuracy,
            "agreement": found.agreement,
            "batch_independent": found.batch_independent,
            "outputs": {
                name: {k: rounded(v, 9 if k == "cosine" else 4) for k, v in asdict(m).items()}
                for name, m in found.outputs.items()
            },
            "shapes": found.shapes,
        }


def reach(folder: Path, stages: Mapping[str, Path], judge: Judge, on_gpu: bool) -> Verdict:
    """Judge the engine in a folder. `stages` holds the graphs that led to it, in order, if any did."""
    manifest, names = Manifest.load(folder), list(stages)
    try:
        compatibility.read_engine(folder, manifest)
    except EngineError as error:
        return Verdict("failed", str(error).replace(str(folder), "."), first_difference="engine")
    if names and hash_file(stages[names[-1]]) != manifest.hashes["onnx"]:
        return Verdict("failed", "The engine was built from another graph. Run `dvc repro`.", first_difference="engine")
    if on_gpu:
        with Engine.load(folder) as engine:
            findings = judge(engine)
            if (manifest.path, manifest.backend) == ("torch-tensorrt", "rtx") and not findings.problems:
                # There RTX compiles each shape's own kernels in the background, and later calls run those.
                timing.wait_until_idle()
                findings = judge(engine)
        names.append("engine")
    elif not names:
        return Verdict(
            "unverified", f"It is built, and nothing has checked it: {manifest.path} has no graph for the CPU."
        )
    else:
        try:
            findings = judge(cpu.faithful_runner(stages[names[-1]]))
        except cpu.CannotRun as error:
            if manifest.plugins:
                return Verdict("unverified", "It is built, and nothing has checked it: its plugins need a GPU.")
            return Verdict("failed", f"Only a GPU can check this engine: ONNX Runtime cannot load its graph ({error}).")
    *earlier, last = names
    where = "gpu" if on_gpu else "cpu"
    if findings.problems:
        stage = graphs.first_difference({name: stages[name] for name in earlier}, judge, last)
        reason = f"{'; '.join(findings.problems)}. The difference first appears at: {stage}."
        return Verdict("failed", reason, where, stage, findings)
    if on_gpu:
        return Verdict("passed", "The engine met its tolerances on the GPU.", where, findings=findings)
    return Verdict(
        "unverified", "Its graph met the tolerances on the CPU; no GPU has run the engine.", where, findings=findings
    )
