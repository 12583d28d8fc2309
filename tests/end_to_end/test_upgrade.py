"""A project that release 0.1.0 wrote: `trt-pipeline init`, then `dvc repro` with no GPU, packed with its DVC cache."""

import json
import shutil

import pytest
from support import DATA, GOOD, stages_run

from pipeline.report import metrics
from pipeline.runtime import Manifest, compatibility
from pipeline.workflow.key import Key


@pytest.fixture
def released(project):
    shutil.unpack_archive(DATA / "project-0.1.0.tar.xz", project.root)
    project.git("init", "--quiet")
    project.commit()
    return project


def test_its_keys_metrics_engines_and_package_open_whole(released):
    files = list(released.root.glob("stages/*/*.json"))
    assert len(files) == 17
    for file in files:
        stored = json.loads(file.read_text())
        read = Key.from_json(stored).to_json()
        assert {name: read["settings"].get(name) for name in stored["settings"]} == stored["settings"]
        assert read | {"settings": None} == stored | {"settings": None}
    entries = metrics.read_current(released.root / "reports/metrics.json", released.metrics["plan"])
    assert {name: entry.to_json() for name, entry in entries.items()} == released.metrics["engines"]
    for folder in (released.engine_folder("edges-fp32"), released.root / "artifacts/package/edges/1/engine"):
        assert compatibility.read_engine(folder, Manifest.load(folder))


@pytest.mark.engine_or_graph
def test_one_dvc_repro_upgrades_it(released):
    assert "trt-pipeline's code changed" in released.command("status", ok=False)
    assert "build@edges-fp16" in stages_run(released.repro())
    assert [entry["status"] for entry in released.metrics["engines"].values()] == [GOOD, GOOD]
    assert (released.root / "artifacts/package/edges/config.pbtxt").exists()
    assert released.command("status") == "Everything is current.\n"
    assert released.git("status", "--short", "dvc.yaml", "params.yaml") == ""
