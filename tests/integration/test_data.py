import tracemalloc

import numpy as np
import pytest
from PIL import Image
from support import dense, graph, normal

from pipeline.config.model import Images
from pipeline.data import images
from pipeline.data.batches import SAMPLES
from pipeline.data.store import Reference
from pipeline.errors import PipelineError

X = normal(70, 8)


def recorded(project):
    project.update("reference")
    return Reference(project.root / "artifacts/reference/m")


def samples(project, name="x"):
    return np.concatenate([b.inputs[name][: b.rows] for b in recorded(project).batches() if b.role == SAMPLES])


def single_rows(folder):
    folder.mkdir()
    for index, row in enumerate(X):
        np.save(folder / f"{index:02}.npy", row)
    (folder / ".DS_Store").write_text("")
    (folder / "README.txt").write_text("")


FORMS = {
    "d.npz": lambda path: np.savez(path, x=X),
    "compressed.npz": lambda path: np.savez_compressed(path, X),
    "d.npy": lambda path: np.save(path, X),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "big-endian.npy": lambda path: np.save(path, X.astype(">f8")),
    "rows": single_rows,
    "parts": lambda path: (path.mkdir(), np.savez(path / "a.npz", x=X[:41]), np.save(path / "b.npy", X[41:])),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data_gives_the_same_samples(project, form):
    FORMS[form](project.root / form)
    project.single("onnx", dense(), data=form)
    assert np.array_equal(samples(project), X)


def test_a_generator_may_reuse_its_buffer(project):
    np.save(project.root / "models/x.npy", X)
    text = """
        import numpy as np
        def feeds():
            buffer = np.empty((10, 8), np.float32)
            for part in np.split(np.load("models/x.npy"), 7):
                buffer[:] = part
                yield {"x": buffer}
    """
    project.write("models/load.py", text)
    project.single(
        "onnx", dense(), data="models/load.py:feeds", deps="models/x.npy", max_samples=65, dims={"batch": {"max": 30}}
    )
    assert np.array_equal(samples(project), X[:65])
    largest = next(batch for batch in recorded(project).batches() if batch.role == "max")
    assert np.array_equal(largest.inputs["x"], X[:30])


def test_the_default_batch_range_and_padding_to_a_step(project):
    project.single("onnx", dense(), {"x": X})
    assert str(recorded(project).ranges["batch"]) == "1 to 32"
    labels = np.tanh(X @ normal(8, 4)).argmax(1)
    labels[:7] += 1
    project.single("onnx", dense(), {"x": X, "labels": labels}, dims={"batch": {"min": 8, "max": 32, "step": 8}})
    assert {len(batch.inputs["x"]) for batch in recorded(project).batches()} == {8, 24, 32}
    entry = project.entry()
    assert (entry["samples"], entry["source_accuracy"], entry["accuracy"]) == (70, 0.9, 0.9)


def test_samples_run_at_their_own_size_or_the_nearest_in_range(project):
    for width in (3, 5, 9):
        project.write(f"data/{width}.npz", {"x": normal(2, width)})
    model = graph("(float[batch, width] x) => (float[batch, width] y) { y = Neg(x) }")
    project.single("onnx", model, data="data", dims={"width": {"min": 2, "opt": 4, "max": 8}})
    reference = recorded(project)
    shapes = [(batch.role, *batch.inputs["x"].shape) for batch in reference.batches()]
    assert shapes == [("min", 1, 2), ("opt", 1, 4), ("max", 2, 8), ("between", 1, 5)] + [
        (SAMPLES, 2, w) for w in (3, 5, 8)
    ]
    assert reference.facts.warnings == [
        "2 of 6 samples lie outside `dims`, and were repeated or cropped to fit. Any labels of theirs are not used."
    ]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_ten_times_the_data_takes_the_same_memory(project, save):
    project.single("onnx", graph("(float[batch, 4096] x) => (float[batch, 4096] y) { y = Neg(x) }"), data="d.npz")
    peaks = []
    for rows in (256, 256, 2560):  # the first run pays for imports
        save(
            project.root / "d.npz", x=np.arange(rows, dtype=np.float32)[:, None] + np.full(4096, len(peaks), np.float32)
        )
        tracemalloc.start()
        assert project.entry()["samples"] == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_an_npz_is_never_unpickled(project, tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    project.single("onnx", dense(), {"x": np.array([Planted()])})
    with pytest.raises(PipelineError, match="never unpickled"):
        project.update()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"a": X, "b": X}, "lacks the input 'x'; it holds 'a', 'b'"),
        ({"x": X[:, :7]}, r"has shape \[70, 7\], and the model takes \[batch, 8\]"),
        ({"x": X[:0]}, "is empty"),
        ({"x": X.astype(str)}, "numbers only"),
        ({"x": X.astype(float) * 1e300}, "values that the model's float32 cannot"),
        ({"x": X, "labels": np.arange(3)}, "70 samples, and labels of shape"),
        ({"x": X * np.nan}, "holds NaN .* The data's 'x' is not finite"),
    ],
)
def test_bad_data_is_named(project, feed, message):
    project.single("onnx", dense(), feed)
    with pytest.raises(PipelineError, match=message):
        project.update()


def test_a_truncated_file_is_named(project):
    np.save(project.root / "x.npy", X)
    (project.root / "x.npy").write_bytes((project.root / "x.npy").read_bytes()[:-9])
    project.single("onnx", dense(), data="x.npy")
    with pytest.raises(PipelineError, match=r"x\.npy is not a whole NumPy file"):
        project.update()


@pytest.fixture
def wide(project):
    """An image 40 wide and 20 high: red, then green in the middle half, then blue."""
    pixels = np.zeros((20, 40, 3), np.uint8)
    pixels[:, :10, 0] = pixels[:, 10:30, 1] = pixels[:, 30:, 2] = 255
    (project.root / "pictures").mkdir()
    Image.fromarray(pixels).save(project.root / "pictures/wide.PNG")
    return project.root / "pictures/wide.PNG"


def test_each_way_to_resize(wide):
    def load(resize, **more):
        return images.load(
            wide, Images(size=8, resize=resize, layout="nhwc", dtype="uint8", interpolation="nearest", **more)
        )

    row = [[255, 0, 0]] * 2 + [[0, 255, 0]] * 4 + [[0, 0, 255]] * 2
    assert load("stretch").tolist() == [row] * 8
    assert load("crop").tolist() == [[[0, 255, 0]] * 8] * 8
    assert load("letterbox").tolist() == [[[114] * 3] * 8] * 2 + [row] * 4 + [[[114] * 3] * 8] * 2
    assert load("fit").tolist() == [row] * 4
    assert load("stretch", color="bgr")[0, 0].tolist() == [0, 0, 255]
    assert load("stretch", color="gray").shape == (8, 8, 1)


@pytest.mark.engine_or_graph
def test_a_folder_of_images_is_normalised_as_stated(project, wide):
    Image.new("L", (5, 9), 51).save(wide.with_name("z.png"))
    model = graph("(float[batch, 3, 8, 8] image) => (float[batch, 3, 1, 1] y) { y = GlobalAveragePool(image) }")
    project.single("onnx", model, data="pictures")
    with pytest.raises(PipelineError, match=r"models\.m\.images: say how"):
        project.update()
    stated = {"size": 8, "resize": "crop", "layout": "NCHW", "scale": 1 / 255, "mean": [0.5, 0.4, 0.3], "std": 0.5}
    project.single(
        "onnx", model, data="pictures", images={**stated, "interpolation": "nearest"}, engine={"precision": "fp16"}
    )
    batch = samples(project, "image")
    project.expect({"image": batch}, y=np.reshape([[-1, 1.2, -0.6], [-0.6, -0.4, -0.2]], (2, 3, 1, 1)))
