"""What a reviewer reads, and the formats that teams store."""

import json
import shutil

import pytest
from support import DATA, GOOD, dense, normal

from pipeline.errors import PipelineError
from pipeline.files import hash_file, read_json
from pipeline.report import metrics, publish

X = normal(4, 8)


def reports(project):
    return [
        (project.root / "reports" / name).read_text("utf-8")
        for name in ("index.html", "summary.md", "plots/error.json")
    ]


@pytest.mark.engine_or_graph
def test_every_report_is_marked_stale_by_a_new_plan_or_a_rerun(project):
    project.single("onnx", dense(), {"x": X})
    project.update("package")
    fresh = reports(project)
    verdict = "passed on a GPU" if GOOD == "passed" else "built, but did not run on a GPU"
    assert (
        f"The engine {verdict}" in fresh[0] and f"The engine {verdict}" in fresh[1] and " stale" not in "".join(fresh)
    )
    project.single("onnx", dense(), {"x": X}, {"validate": {"max_error": 0.1}})
    project.update("save")
    assert (
        project.metrics["stale"]
        and ["is stale" in text or "(stale)" in text for text in reports(project)] == [True] * 3
    )
    project.update("package")
    assert not project.metrics["stale"] and not (project.root / "artifacts/package.stale").exists()
    shutil.rmtree(project.engine_folder())
    project.update("build")
    assert project.metrics["stale"] and not (project.root / "artifacts/package").exists()


def test_the_manifest_traces_an_engine_to_each_thing_that_made_it(project):
    def hashes(weight=None, x=X, **engine):
        project.single("onnx", dense(weight), {"x": x}, engine)
        project.update("build")
        return project.manifest().hashes

    def differing(**change):
        return {name for name, digest in hashes(**change).items() if digest != first[name]}

    first, made = hashes(), project.manifest().provenance
    assert made["files"] == {name: hash_file(project.root / name) for name in ("models/data.npz", "models/m.onnx")}
    assert (made["source"], made["data"]) == ("models/m.onnx", "models/data.npz")
    assert {"onnx", "onnxsim", "tensorrt_rtx"} <= set(made["libraries"])
    assert differing(weight=normal(8, 4, seed=1)) == {"engine", "onnx", "source", "weights"}
    assert differing(x=X + 1) - {"engine"} == {"data"}
    assert differing(build={"optimization_level": 0}) - {"engine"} == {"settings", "plan"}


def test_metrics_of_the_first_release_open_whole_and_newer_ones_are_refused(project):
    path = project.write("reports/metrics.json", (DATA / "metrics-1.json").read_text("utf-8"))
    stored = read_json(path)
    publish.write(path.parent, metrics.read_current(path, stored["plan"]))
    assert all("digits-keras-fp16" in text for text in reports(project))
    project.single("onnx", dense())
    project.update("save")
    assert project.metrics == {**stored, "stale": True}
    project.write("reports/metrics.json", newer := json.dumps({**stored, "format_version": 2}))
    with pytest.raises(PipelineError, match=r"metrics.json has format version 2.*Upgrade"):
        project.update()
    assert path.read_text() == newer
