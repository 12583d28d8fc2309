"""Detection as a whole: images and labels in, NMS inside the engine, mAP as the tolerance, and boxes on a photo."""

import json
import zipfile

import numpy as np
import pytest
from PIL import Image
from support import GOOD, dense, graph, normal

import pipeline
from pipeline.detection import coco
from pipeline.errors import PipelineError
from pipeline.project import params

IMAGES = {"size": 32, "resize": "letterbox", "layout": "nchw", "scale": 1 / 255, "pad": 0}
NMS = {"nms": {"max_detections": 8, "max_candidates": 16}}


def detector():
    """Finds red, green and blue cells of 8 pixels, as three classes."""
    y, x = np.mgrid[4:32:8, 4:32:8].reshape(2, -1)
    grid = np.array([[x, y, np.full(16, 8), np.full(16, 8)]], np.float32)
    return graph(
        """(float[batch, 3, 32, 32] image) => (float[batch, 7, 16] found) {
        cells = Conv<strides=[8, 8]>(image, w) scores = Reshape(cells, flat)
        none = MatMul(zero, scores) boxes = Add(none, grid) found = Concat<axis=1>(boxes, scores) }""",
        w=np.eye(3, dtype=np.float32)[:, :, None, None] * np.full((8, 8), 1 / 64, np.float32),
        flat=[0, 3, 16],
        zero=np.zeros((4, 3), np.float32),
        grid=grid,
    )


def photos(project, count=12):
    """Write images of 128 by 64, with both kinds of labels. Return each one's cell as corners, and its class."""
    random, drawn = np.random.default_rng(0), []
    for number in range(count):
        x, y, label = 32 * int(random.integers(4)), 32 * int(random.integers(2)), number % 3
        (pixels := np.zeros((64, 128, 3), np.uint8))[y : y + 32, x : x + 32, label] = 180 + 5 * number
        project.write(f"models/labels/{number}.txt", f"{label} {(x + 16) / 128} {(y + 16) / 64} 0.25 0.5\n")
        Image.fromarray(pixels).save(project.write(f"models/images/{number}.png", ""))
        drawn.append(([x, y, x + 32, y + 32], label))
    record = {
        "images": [{"id": n + 7, "file_name": f"{n}.png", "width": 128, "height": 64} for n in range(count)],
        "categories": [{"id": own} for own in (1, 3, 90)],
        "annotations": [
            {"image_id": n + 7, "bbox": [*box[:2], 32, 32], "category_id": (1, 3, 90)[label]}
            for n, (box, label) in enumerate(drawn)
        ],
    }
    project.write("models/coco.json", json.dumps(record))
    return drawn


def set_up(project, labels="models/labels", **engine):
    model = {"data": "models/images", "images": IMAGES, "labels": labels, "dims": {"batch": {"max": 4}}}
    project.single("onnx", detector(), engine={"postprocess": NMS, "validate": {"metric": "coco"}, **engine}, **model)


@pytest.mark.parametrize(
    ("labels", "engine"),
    [
        ("models/labels", {"precision": "fp16"}),
        ("models/coco.json", {"precision": "fp16", "io": "fp16"}),
        ("models/labels", {"preprocess": {"scale": 1 / 255, "reverse_channels": True}}),
    ],
)
@pytest.mark.engine_or_graph
def test_a_detector_is_scored_by_map_and_draws_its_boxes_on_the_photo(project, loadable, run, labels, engine):
    box, label = photos(project)[5]
    set_up(project, labels, **engine)
    entry = project.entry()
    assert (entry["status"], entry["warnings"]) == (GOOD, [])
    assert entry["accuracy"] == entry["source_accuracy"] == pytest.approx(1)
    assert "mAP 1 (1)" in (project.root / "reports/summary.md").read_text()
    manifest = project.manifest()
    assert [t.shape for t in manifest.outputs] == [("batch", 8, 4), ("batch", 8), ("batch", 8), ("batch",), ("batch",)]
    assert (manifest.preprocessing["resize"], manifest.postprocessing["nms"]["iou"]) == ("letterbox", 0.7)

    photo, drawing = project.root / "models/images/5.png", project.root / "boxes.png"
    result = run("infer", project.engine_folder(), "--input", photo, "--draw", drawing, "--seconds", 0.01, "--json")
    assert [(found["box"], found["label"]) for found in result["detections"][str(photo)]] == [(box, label)]
    changed = np.argwhere((np.asarray(Image.open(drawing)) != np.asarray(Image.open(photo))).any(axis=2))
    assert abs(changed.min(axis=0)[::-1] - box[:2]).max() <= 1
    assert "other than the input" in run("infer", project.engine_folder(), "--input", photo, "--draw", photo, code=2)


def test_map_of_raw_outputs_falls_with_wrong_labels(project):
    photos(project)
    for number in range(0, 12, 3):  # the whole of class 0
        project.write(f"models/labels/{number}.txt", "0 0.5 0.5 0.02 0.02\r\n\r\n")
    set_up(project, postprocess={}, validate={"metric": "coco", "min_accuracy": 0.9})
    entry = project.entry()
    assert (entry["status"], entry["accuracy"]) == ("failed", pytest.approx(2 / 3))
    assert "mAP is 0.6667, below min_accuracy 0.9" in entry["reason"]


def test_images_that_the_labels_lack_are_reported_unless_they_are_few(project):
    photos(project)
    set_up(project)
    (project.root / "models/labels/1.txt").unlink()
    assert project.entry()["warnings"] == []
    (project.root / "models/labels/2.txt").rename(project.root / "models/labels/02.txt")
    assert "models/labels lacks 2 of 12 images, such as models/images/1.png" in project.entry()["warnings"][0]


def test_map_counts_each_overlap_threshold_and_passes_over_crowds():
    labels = [np.array([[0, 0, 10, 10, 0, 0], [50, 50, 90, 90, 0, 1], [-1] * 6])]
    rows = np.array([[[60, 60, 70, 70, 0.9, 0], [0, 0, 10, 7.2, 0.8, 0]]])
    assert coco.mean_average_precision({"y": rows}, labels) == pytest.approx(0.5)
    assert coco.mean_average_precision({"y": 0 * rows}, labels) == 0


def test_a_limit_that_cuts_detections_is_reported_and_a_changed_one_rebuilds(project):
    feed = {"image": np.random.default_rng(0).random((4, 3, 32, 32), np.float32)}
    project.single("onnx", detector(), feed, {"postprocess": NMS})
    assert "On 4 of 4 samples, NMS reaches `max_candidates` or `max_detections`" in project.entry()["warnings"][0]
    project.single("onnx", detector(), feed, {"postprocess": {"nms": {"max_detections": 16}}})
    assert {"cases@e", "precision@e", "build@e"} <= project.update() - {"export@m"}
    assert (project.entry()["status"], project.entry()["warnings"]) == (GOOD, [])


@pytest.mark.parametrize(
    ("file", "text", "engine", "message"),
    [
        ("models/labels/3.txt", "0 0.5 0.5 0.1 0.1 0.9", {}, "3.txt:1 is not a class and the x, y"),
        ("models/labels/3.txt", "0 10 20 30 40", {}, r"labels: models/labels/3.txt:1 is not a class and the x, y"),
        (
            "models/labels/3.txt",
            "",
            {"postprocess": {"nms": {"layout": "yolov5"}}},
            r"nms.layout: the model gives found",
        ),
        ("models/labels/3.txt", "", {"postprocess": {"nms": {"output": "y"}}}, "there is no output 'y'"),
        ("models/labels/3.txt", "", {"postprocess": {"nms": {"max_detections": 2000}}}, "above max_candidates"),
    ],
)
def test_bad_labels_and_settings_name_their_place(project, file, text, engine, message):
    photos(project)
    project.write(file, text)
    set_up(project, **engine)
    with pytest.raises(PipelineError, match=message):
        project.update()


def test_a_metric_gets_all_held_out_samples_at_once_and_steers_repair(tmp_path):
    """The labels need digits that fp16 lacks, while the error stays far below its default tolerance."""
    model = graph(
        "(float[batch, 8] x) => (float[batch, 8] y) { h = MatMul(x, w) y = Add(h, b) }",
        w=np.eye(8, dtype=np.float32),
        b=np.full(8, 2000, np.float32),
    )
    x, sizes = normal(80, 8), []

    def score(outputs, labels, within):
        sizes.append(len(labels))
        return np.mean(abs(outputs["y"] - labels) < within)

    def optimize(**settings):
        tolerances = {"metric": score, "metric_args": {"within": 0.05}}
        samples = [{"x": x, "labels": x + 2000}]
        return pipeline.optimize(model, samples, precision="fp16", validate=tolerances, **settings).verdict

    plain = optimize(repair=False)
    assert (plain.status, plain.failed_checks, plain.source_accuracy) == ("failed", ["metric"], 1)
    assert plain.error < 1e-3 and set(sizes) == {80} and not plain.warnings
    repaired = optimize(repair="cpu", search={"min_share": 0})
    assert (repaired.status, repaired.accuracy) == (GOOD, 1)
    assert "Add_1" in [node.name for node in repaired.fp32_nodes] and sizes[-1] == repaired.held_out_samples < 80


@pytest.mark.parametrize(
    ("body", "labels", "message"),
    [
        ("return 1", False, "validate.metric: the samples have no `labels`"),
        ("return {'f1': 1}", True, "Return one number"),
        ("return 0", True, "own score is 0, so no engine could miss this"),
        ("return float('nan')", True, "it gives nan for the source model"),
    ],
)
def test_a_metric_that_proves_nothing_is_refused(project, body, labels, message):
    project.write("models/eval.py", f"def score(outputs, labels): {body}")
    feed = {"x": normal(6, 8), **({"labels": normal(6)} if labels else {})}
    project.single("onnx", dense(), feed, {"validate": {"metric": "models/eval.py:score"}})
    with pytest.raises(PipelineError, match=message):
        project.update()


def test_the_gate_holds_a_metric_to_the_last_release(project):
    def release(score):
        project.write("models/eval.py", f"def score(outputs, labels): return {score}")
        feed, engine = {"x": normal(6, 8), "labels": normal(6)}, {"validate": {"metric": "models/eval.py:score"}}
        gate = {"baseline": "HEAD", "max_accuracy_drop": 0.5} if (project.root / "reports").exists() else {}
        project.single("onnx", dense(), feed, engine, {"gate": gate})
        project.update("gate")

    project.git("init", "--quiet")
    release(31.5)
    project.commit()
    release(31.2)
    with pytest.raises(PipelineError, match=r"metric fell from 31\.5 to 30, beyond max_accuracy_drop"):
        release(30)


@pytest.mark.parametrize("labels", ["models/labels", "models/images", None])
def test_init_sets_up_an_ultralytics_checkpoint_without_running_it(project, run, labels):
    photos(project)
    for file in list(project.root.glob("models/labels/*")):
        file.rename(project.root / (labels or "") / file.name)
    with zipfile.ZipFile(project.root / "best.pt", "w") as archive:
        archive.writestr("best/data.pkl", b"cultralytics.nn.tasks\nDetectionModel\n.")
    run("init", project.root, "--from", project.root / "best.pt", "--data", project.root / "models/images")
    settings = params.load(project.params)
    model, engine = settings.models["best"], settings.engines["best-fp16"]
    assert (model.task, model.labels, model.images.resize) == ("detection", labels, "letterbox")
    assert engine.postprocess.nms and str(engine.tolerances.metric).endswith("mean_average_precision") == bool(labels)
    assert ("No YOLO labels were found" in project.params.read_text()) == (not labels)
