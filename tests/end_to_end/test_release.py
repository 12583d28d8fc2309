"""A project over time: the gate against a baseline, `diff`, removed engines, and merges."""

import json
import re

import numpy as np
import pytest
from support import DATA, GOOD, dense, graph, normal, shell, stages_run

from pipeline.errors import PipelineError

X, WEIGHT = normal(100, 8), normal(8, 4)
FEED = {"x": X, "labels": (X @ WEIGHT).argmax(1)}
GATE = {"gate": {"baseline": "v1", "max_accuracy_drop": 0.01, "max_slowdown": 0.1}}


def release(project, edit=None):
    project.single("onnx", dense(WEIGHT), FEED)
    project.update()
    if edit:
        edit(metrics := project.metrics)
        project.write("reports/metrics.json", json.dumps(metrics))
    project.git("init", "--quiet")
    project.commit()
    project.git("tag", "v1")


@pytest.mark.parametrize("name", ["e", "renamed"])
def test_a_model_that_has_lost_accuracy_is_stopped_and_the_reports_say_so(project, run, name):
    release(project)
    project.single("onnx", dense(WEIGHT), FEED, top=GATE)
    project.update("package")
    project.single("onnx", dense(-WEIGHT), FEED, top=GATE)
    project.params.write_text(project.params.read_text().replace("  e:", f"  {name}:"))
    with pytest.raises(PipelineError, match=rf"(?s)worse than at v1:.*{name}: accuracy fell from 100.00% to 0.00%"):
        project.update("package")
    assert not (project.root / "artifacts/package").exists()
    shown = [(project.root / "reports" / page).read_text("utf-8") for page in ("summary.md", "index.html")]
    shown += [run("diff", "v1", "--params", project.params, *flags) for flags in ((), ("--md",))]
    assert all("100.00% → 0.00%" in text for text in shown)
    shown[1] = re.sub(r"<[^>]*>", "", shown[1].partition("</style>")[2])
    shown.append(project.command("status", ok=False))
    for text in shown:
        assert text.lstrip("# \n").startswith("The gate refuses this release") and "accuracy fell" in text[:200]
        assert "(deploy)" not in text and "To deploy" not in text
    found = run("diff", "v1", "--params", project.params, "--json")["engines"][name]
    assert (found["earlier_name"], found["accuracy_drop"], found["after"]["status"]) == ("e", 1, GOOD)


def test_a_renamed_model_does_not_get_round_the_gate(project):
    release(project)
    project.single("onnx", dense(-WEIGHT), FEED, top=GATE)
    renamed = project.params.read_text().replace("  e:", "  e2:").replace("  m:", "  m2:")
    project.params.write_text(renamed.replace("model: m\n", "model: m2\n"))
    with pytest.raises(PipelineError, match="e2: accuracy fell"):
        project.update("gate")


def test_a_newly_deployed_engine_is_compared_with_the_one_that_it_replaces(project, run):
    project.single("onnx", dense(WEIGHT), FEED)
    model = {"framework": "onnx", "source": "models/m.onnx", "data": "models/data.npz"}
    both = {"wide": {"model": "m"}, "small": {"model": "m", "dims": {"batch": {"max": 2}}}}
    project.git("init", "--quiet")
    for deployed in both:
        project.configure(models={"m": {**model, "deploy": deployed}}, engines=both)
        project.update()
        project.commit()
    found = run("diff", "HEAD~1", "--params", project.params, "--json")["engines"]["small"]
    assert (found["earlier_name"], found["interface_changes"]) == ("wide", ["axis 'batch' was 1 to 32, and is 1 to 2"])


@pytest.mark.parametrize("more", [{}, {"min_accuracy": 0.9}, {"max_accuracy_drop": 0.01}])
def test_the_reported_accuracy_is_of_the_named_output_and_leaves_out_padding(project, more):
    text = (
        "(float[batch, 8] x) => (float[batch, 8] embedding, float[batch, 4] y) { embedding = Neg(x) y = MatMul(x, w) }"
    )
    labels = np.where(np.arange(100) % 10, FEED["labels"], -100)
    project.single(
        "onnx", graph(text, w=WEIGHT), {"x": X, "labels": labels}, {"validate": {"top1_outputs": "y", **more}}
    )
    entry = project.entry()
    assert (entry["accuracy"], entry["source_accuracy"], entry["warnings"]) == (1, 1, [])


def test_removing_the_labels_does_not_get_round_the_gate(project):
    release(project)
    project.single("onnx", dense(-WEIGHT), {"x": X}, top=GATE)
    with pytest.raises(PipelineError, match="no longer measured"):
        project.update("gate")


def test_a_changed_interface_is_stopped_unless_it_is_accepted(project, run, capsys):
    release(project)
    model = graph("(float[batch, 8] x) => (float[batch, 4] scores) { scores = MatMul(x, w) }", w=WEIGHT)
    engine = {"io": "fp16", "precision": "fp16", "dims": {"batch": {"max": 2}}}
    project.single("onnx", model, FEED, engine, top=GATE)
    with pytest.raises(PipelineError, match=r"(?s)breaks its clients.*output 'y' is gone.*allow_interface_change"):
        project.update("gate")
    project.single("onnx", model, FEED, engine, top={"gate": {**GATE["gate"], "allow_interface_change": True}})
    project.update("gate")
    assert "can break callers: output 'y' is gone" in capsys.readouterr().err
    assert run("diff", "v1", "--params", project.params, "--json")["engines"]["e"]["interface_changes"] == [
        "axis 'batch' was 1 to 32, and is 1 to 2",
        "input 'x' was float32[batch, 8], and is float16[batch, 8]",
        "output 'scores' is new",
        "output 'y' is gone",
    ]


@pytest.mark.parametrize(("sizes", "passes"), [({"max": 64}, True), ({"max": 8}, False), ({"min": 2}, False)])
def test_a_wider_range_and_a_further_engine_break_no_client(project, sizes, passes):
    release(project)
    model = {"framework": "onnx", "source": "models/m.onnx", "data": "models/data.npz", "deploy": "e"}
    both = {"e": {"model": "m", "dims": {"batch": sizes}}, "half": {"model": "m", "precision": "fp16", "io": "fp16"}}
    project.configure(models={"m": model}, engines=both, **GATE)
    project.update()
    assert ("refusal" not in project.metrics) == passes and "half" not in project.metrics.get("refusal", "")


def test_removing_most_labels_does_not_get_round_the_gate(project):
    release(project)
    project.single(
        "onnx", dense(WEIGHT), {"x": X, "labels": np.where(np.arange(100) < 2, FEED["labels"], -1)}, top=GATE
    )
    with pytest.raises(PipelineError, match="no longer measured"):
        project.update("gate")


@pytest.mark.parametrize(("gpu", "ms", "passes"), [("A", 2.24, True), ("A", 2.5, False), ("B", 9, True)])
def test_a_slowdown_counts_on_the_same_gpu_and_beyond_noise(project, gpu, ms, passes):
    """No GPU is slower on request, so the timings are written into the metrics."""

    def timed(metrics, gpu="A", ms=2.0):
        metrics["engines"]["e"] |= {"gpu": gpu, "timings": {"batch=1": {"p50_ms": ms + 0.1, "device_ms": ms}}}

    release(project, timed)
    project.single("onnx", dense(WEIGHT), FEED, top=GATE)
    project.update()
    timed(metrics := project.metrics, gpu, ms)
    project.write("reports/metrics.json", json.dumps(metrics))
    log = project.stage("gate", "--planned", ok=passes)
    assert ("device_ms rose by 25%" in log, "not timed on the same kind of GPU" in log) == (not passes, gpu == "B")


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ({"baseline": "v2"}, "gate.baseline: git knows no revision 'v2'"),
        ({"baseline": "--output=x"}, "git knows no revision"),
        ({"max_slowdown": 0.1}, "needs a `baseline`"),
    ],
)
def test_a_gate_that_cannot_compare_is_refused(project, gate, message):
    release(project)
    project.single("onnx", dense(WEIGHT), FEED, top={"gate": gate})
    with pytest.raises(PipelineError, match=message):
        project.update()


def test_the_metrics_of_release_0_1_serve_as_a_baseline(project, run):
    old = json.loads((DATA / "metrics-1-gpu.json").read_text("utf-8"))
    release(project, lambda metrics: metrics.update(old))
    project.update()
    found = run("diff", "v1", "--params", project.params, "--json")["engines"]
    assert all(found[name]["before"]["accuracy"] == entry["accuracy"] for name, entry in old["engines"].items())


def engines(project, **settings):
    models = {"m": {"framework": "onnx", "source": "models/m.onnx"}}
    project.configure(models=models, engines={name: {"model": "m", **own} for name, own in settings.items()})


def test_a_renamed_engine_leaves_nothing_behind(project):
    project.write("models/m.onnx", dense())
    engines(project, old={})
    project.with_dvc().record()
    engines(project, new={})
    project.repro()
    assert "old" not in (project.root / "dvc.lock").read_text()
    assert [folder.name for folder in (project.root / "artifacts/validate").iterdir()] == ["new"]
    assert (project.root / "artifacts/removed/engines/old/model.engine").is_file()
    project.commit()
    clone = project.clone("clone")
    clone.dvc("cache", "dir", "--local", project.root / ".dvc/cache")
    clone.dvc("checkout")
    assert stages_run(clone.repro()) == {"plan"} and clone.git("status", "--short") == ""


def test_resolve_settles_two_branches_with_no_rebuild(project):
    apart = {"validate": {"max_error": 0.01, "min_cosine": 0.9}}  # so that git merges params.yaml by itself
    project.write("models/m.onnx", dense())
    engines(project, a={"precision": "fp32", **apart}, b={**apart, "precision": "fp32"})
    project.with_dvc().record()
    project.commit()
    project.git("tag", "start")
    for branch, first, second in (("one", "fp16", "fp32"), ("two", "fp32", "fp16")):
        project.git("checkout", "--quiet", "-b", branch, "start")
        engines(project, a={"precision": first, **apart}, b={**apart, "precision": second})
        project.record()
        project.commit()
    assert "CONFLICT" in shell("git", "merge", "one", cwd=project.root, ok=False)
    assert stages_run(project.command("resolve")) == {"plan", "report", "gate", "package"}
    project.git("commit", "--no-edit")
    assert project.git("status", "--short") == ""
    assert [entry["precision"] for entry in project.metrics["engines"].values()] == ["fp16", "fp16"]
    assert "Everything is current" in project.command("status")


def test_resolve_leaves_a_conflict_in_the_users_own_files_to_them(project):
    project.write("models/m.onnx", dense())
    engines(project, a={})
    project.with_dvc().commit()
    project.git("tag", "start")
    for precision in ("fp16", "bf16"):
        project.git("checkout", "--quiet", "-b", precision, "start")
        engines(project, a={"precision": precision})
        project.commit()
    shell("git", "merge", "fp16", cwd=project.root, ok=False)
    assert "Settle the conflicts in params.yaml first" in project.command("resolve", ok=False)


TRAINING = """
  train:
    cmd: mkdir -p checkpoints && echo first > checkpoints/1.pt
    outs:
      - checkpoints: {persist: true}
"""


@pytest.mark.parametrize("feeds_the_plan", [False, True])
def test_resolve_neither_runs_nor_restores_nor_stages_what_is_the_users(project, feeds_the_plan):
    project.write("models/m.onnx", dense())
    engines(project, a={})
    stages = (project.with_dvc().root / "dvc.yaml").read_text() + TRAINING
    project.write("dvc.yaml", stages.replace("[models]", "[models, checkpoints]") if feeds_the_plan else stages)
    project.repro("train")
    project.record()
    project.commit()
    mine = [
        "checkpoints/1.pt",
        "checkpoints/2.pt",
        "stages/local.env",
        "stages/build/own.json",
        "reports/plots/own.json",
    ]
    for name in mine:
        project.write(name, "{}")
    log = project.command("resolve", ok=not feeds_the_plan)
    assert ("`dvc commit` them" in log) == feeds_the_plan
    assert [(project.root / name).read_text() for name in mine] == ["{}"] * len(mine)
    assert not set(mine) & set(project.git("diff", "--cached", "--name-only").split())


def test_resolve_leaves_the_users_merge_of_a_file_in_stages(project):
    project.write("models/m.onnx", dense())
    engines(project, a={})
    project.with_dvc().commit()
    project.git("tag", "start")
    for branch in ("one", "two"):
        project.git("checkout", "--quiet", "-b", branch, "start")
        project.write("stages/train.py", branch)
        project.commit()
    shell("git", "merge", "one", cwd=project.root, ok=False)
    merged = project.write("stages/train.py", "both")
    assert "Settle the conflicts in stages/train.py" in project.command("resolve", ok=False)
    assert merged.read_text() == "both"
