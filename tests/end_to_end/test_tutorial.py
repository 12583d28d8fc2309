"""Follow docs/tutorial.md as a reader would: save its files, run its commands, and look for the output that it shows.

A `python` or `yaml` block is saved under the name in its first line, and an `sh` block is run. A `text` block is part
of what the last command prints without a GPU. A comment before a block can say `not run` or `needs a GPU`.
"""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support import GOOD, HAS_GPU, REPOSITORY, Project, shell

from pipeline import Verdict
from pipeline.runtime import Manifest

BLOCK = re.compile(r"^(?:<!-- test: ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def without_errors(text):
    """A measured error, such as 4.7e-04, varies with the machine."""
    return re.sub(r"\d\.\de-\d\d", "ERROR", text)


def follow(page, folder):
    """Return what the last command that ran has printed."""
    printed, noted = "", folder / "folder.txt"
    for note, language, code in BLOCK.findall(page):
        assert note in ("", "not run", "needs a GPU")
        if note == "not run" or (note and not HAS_GPU):
            continue
        if language == "sh":
            printed = shell("sh", "-ec", f'{code}pwd > "$NOTED"', cwd=folder, NOTED=str(noted))
            folder = Path(noted.read_text().strip())
        elif language == "text":
            for line in [] if HAS_GPU else code.splitlines():
                assert without_errors(line) in without_errors(printed), printed
        else:
            (folder / re.match(r"# (\S+\.(py|yaml))\n", code)[1]).write_text(code, encoding="utf-8")
    return printed


@pytest.mark.engine_or_graph
def test_the_tutorial_leads_from_a_pytorch_model_to_a_deployed_engine(tmp_path):
    printed = follow((REPOSITORY / "docs/tutorial.md").read_text(encoding="utf-8"), tmp_path)

    trial = Verdict.load(tmp_path / "stripes-trial/verdict.json")
    assert (trial.status, trial.samples) == (GOOD, 64)

    project = Project(tmp_path / "stripes")
    entry = project.metrics["engines"]["stripes-fp16"]
    assert (entry["status"], entry["precision"], entry["accuracy"]) == (GOOD, "fp16", 1)
    assert 0 < entry["error"] < entry["max_error"] == 0.01
    assert entry["hashes"]["weights"] == trial.hashes["weights"]

    committed = set(project.git("ls-tree", "-r", "--name-only", "v1").split())
    assert {"params.yaml", "dvc.lock", "reports/summary.md", "stages/build/stripes-fp16.json"} <= committed
    assert not [name for name in committed if name.endswith((".pt", ".npz", ".engine", ".pyc"))]

    assert Manifest.load(tmp_path / "server/engine").hashes == entry["hashes"]
    package = json.loads((project.root / "artifacts/package/package.json").read_text(encoding="utf-8"))
    assert list(package["models" if HAS_GPU else "left_out"]) == ["stripes"]
    if HAS_GPU:
        assert printed.split()[-1] == "vertical"
    else:  # the image of serve.py, through the graph that the engine was built from
        session = onnxruntime.InferenceSession(project.root / "artifacts/precision/stripes-fp16/model.onnx")
        assert session.run(["logits"], {"image": np.tile(np.float32([1, -1]), (1, 1, 16, 8))})[0].argmax() == 1
