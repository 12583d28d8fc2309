"""A file that should be data runs no code without `trust_code`. Each file here would only create a marker."""

import dataclasses
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import GOOD, dense, fetch, normal

import pipeline
from pipeline.config.model import SourceSettings
from pipeline.errors import PipelineError
from pipeline.files import hash_file
from pipeline.runtime import Manifest

X = normal(8, 4)


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """Those that we do not install. Keras 2 would otherwise be tried in every other test too."""
    folder = tmp_path_factory.mktemp("libraries")
    fetch(folder, "ultralytics==8.4.190", "opencv-python-headless", "tf-keras==2.22.0")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for name, value in {"YOLO_CONFIG_DIR": folder, "YOLO_OFFLINE": 1, "YOLO_AUTOINSTALL": False}.items():
            patch.setenv(name, str(value))
        yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "tf_keras"]:
        del sys.modules[name]


def yolo(file, **settings):
    from pipeline.tasks import detection

    return detection.model(SourceSettings(framework="torch", source=str(file), task="detection", **settings))[0]


@pytest.mark.parametrize("fused", [False, True])
def test_an_ordinary_yolo_needs_no_setting(libraries, tmp_path, fused):
    import torch
    import ultralytics

    model = ultralytics.YOLO("yolov8n.yaml")
    if fused:
        model.fuse(verbose=False)
    model.save(tmp_path / "best.pt")
    images = torch.rand(1, 3, 64, 64)
    safe, trusted = (yolo(tmp_path / "best.pt", trust_code=trust)(images)["predictions"] for trust in (False, True))
    assert safe.std() > 0 and torch.equal(safe, trusted)


def test_a_yolo_checkpoint_calls_nothing(libraries, tmp_path):
    import torch
    from ultralytics.nn.tasks import DetectionModel

    marker, file = tmp_path / "marker", tmp_path / "best.pt"
    expression = f"open({str(marker)!r}, 'w').close()"
    torch.save({"model": DetectionModel("yolov8n.yaml", verbose=False), "note": Call(eval, expression)}, file)
    with pytest.raises(PipelineError, match=r"could run code, as it holds a .*eval.*trust_code: true"):
        yolo(file)
    torch.save({"model": Call(DetectionModel, {"activation": expression, "nc": 1, "backbone": [], "head": []})}, file)
    with pytest.raises(PipelineError):
        yolo(file)
    assert not marker.exists()


def test_pickled_weights_need_trust(tmp_path):
    import torch

    net, marker = torch.nn.Linear(4, 2), tmp_path / "marker"
    torch.save({"model": net, "note": Call(Path.touch, marker)}, tmp_path / "last.pt")
    with pytest.raises(PipelineError, match="trust_code: true"):
        pipeline.optimize(net, X, weights=tmp_path / "last.pt")
    assert not marker.exists()
    assert pipeline.optimize(net, X, weights=tmp_path / "last.pt", trust_code=True).status == GOOD


@pytest.mark.parametrize(("library", "suffix"), [("keras", "keras"), ("tf_keras", "keras"), ("tf_keras", "h5")])
def test_a_lambda_layer_needs_trust(libraries, tmp_path, library, suffix):
    from pipeline.sources.tensorflow import keras_file

    keras, marker, file = __import__(library), tmp_path / "marker", tmp_path / f"model.{suffix}"
    double = eval(f"lambda x: (open({str(marker)!r}, 'w').close(), 2 * x)[1]")
    keras.Sequential([keras.Input((4,)), keras.layers.Lambda(double, output_shape=(4,))]).save(str(file))
    marker.unlink(missing_ok=True)
    with pytest.raises(PipelineError, match=r"a Python lambda.*trust_code: true"):
        pipeline.optimize(file, X)
    assert not marker.exists()
    trusted = keras_file.load(file, SourceSettings(framework="tensorflow", source=str(file), trust_code=True))
    np.testing.assert_allclose(trusted(X), 2 * X)


def test_keras_2_loads_its_own_layers_and_nothing_else(libraries, tmp_path):
    import tf_keras

    from pipeline.sources.tensorflow import keras_file

    def load(name):
        return keras_file.load(tmp_path / name, SourceSettings(framework="tensorflow", source=name))

    x = tf_keras.Input((4,))
    model = tf_keras.Model(x, tf_keras.layers.Dense(2, "relu")(2 * x[:, :3]))
    for name in ("model.h5", "model.keras"):
        model.save(str(tmp_path / name))
        np.testing.assert_allclose(load(name)(X), model(X))
    changes = {b'"math.multiply"': b'"load_library"', b'"keras.layers"': b'"subprocess"'}
    for old, new in changes.items():
        with zipfile.ZipFile(tmp_path / "model.keras") as plain, zipfile.ZipFile(tmp_path / "odd.keras", "w") as odd:
            for name in plain.namelist():
                odd.writestr(name, plain.read(name).replace(old, new))
        with pytest.raises(PipelineError, match="could run code"):
            load("odd.keras")


def test_inspect_loads_no_plugin_unless_told(tmp_path, run):
    folder = pipeline.optimize(dense(), normal(8, 8), output_dir=tmp_path / "engine").folder
    (plugin := folder / "plugin.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    manifest = dataclasses.replace(
        Manifest.load(folder), plugins=("plugin.py",), files={"plugin.py": hash_file(plugin)}
    )
    manifest.save(folder)
    assert "pass --allowHostCode" in run("inspect", folder) and not (tmp_path / "marker").exists()
    assert "--allowHostCode" not in run("inspect", folder, "--allowHostCode")
    assert (tmp_path / "marker").exists() == (GOOD == "passed")
