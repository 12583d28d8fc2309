import re

import pytest
from support import dense, normal

from pipeline.config.document import MAX_BYTES
from pipeline.errors import SettingsError
from pipeline.project import params

GOOD = """\
models:
  m:
    framework: onnx
    source: models/m.onnx
    dims:
      batch: {min: 1, opt: [1, 4], max: 8}
engines:
  e:
    model: m
    precision: fp16
    validate: {max_error: 0.001}
"""


def load(project, text):
    project.params.write_bytes(text if isinstance(text, bytes) else text.encode())
    return params.load(project.params)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + GOOD,
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("fp16", "FP16").replace("framework: onnx", "framework: ONNX"),
        GOOD.replace("fp16", "float16"),
        GOOD.replace("0.001", "1e-3"),
        GOOD.replace("0.001", "'1e-3'"),
        GOOD.replace("models/m", "models\\m"),
        GOOD + "    build:\n",
        GOOD + "train: {epochs: 3, models: 2}\n",
        "defaults: {precision: fp16}\n" + GOOD.replace("    precision: fp16\n", ""),
        "half: &half {precision: fp16}\n" + GOOD.replace("precision: fp16", "<<: *half"),
    ],
)
def test_the_ways_that_people_write_it_give_the_same_settings(project, text):
    plain, other = load(project, GOOD), load(project, text)
    for section in ("models", "engines"):
        assert [s.model_dump() for s in getattr(other, section).values()] == [
            s.model_dump() for s in getattr(plain, section).values()
        ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("precision:", "precison:", ":10: engines.e.precison: unknown key. Did you mean 'precision'?"),
        ("max_error", "max_eror", ":11: engines.e.validate.max_eror: unknown key. Did you mean 'max_error'?"),
        ("min: 1", "mni: 1", ":6: models.m.dims.batch.mni: unknown key. Did you mean 'min'?"),
        ("fp16", "fp17", ":10: engines.e.precision: 'fp17' is not supported. Choose 'fp32', 'fp16', 'bf16'"),
        ("    model: m\n", "", ":8: engines.e.model: this key is missing. Add it."),
        ("model: m", "model: mm", ":9: engines.e.model: there is no model 'mm'. Did you mean 'm'?"),
        ("min: 1", "min: 9", ":6: models.m.dims.batch: min 9 is above max 8."),
        ("[1, 4]", "[1, 40]", ":6: models.m.dims.batch: opt 40 is outside"),
        ("max: 8", "max: 8, step: 2", ":6: models.m.dims.batch: 4 is not min 1 plus a multiple of step 2"),
        ("max: 8", "max: true", ":6: models.m.dims.batch.max: expected a number, not true"),
        ("0.001", "-1", ":11: engines.e.validate.max_error: expected greater than 0"),
        ("0.001", ".nan", ":11: engines.e.validate.max_error: expected a finite number"),
        ("precision: fp16", "dims: {batch: {min: 16}}", ":10: engines.e.dims.batch: together with the model's dims"),
        ("precision: fp16", "build: {workspace: 4}", ":10: engines.e.build.workspace: expected at least 1MiB"),
        ("m.onnx", "m.py", ":4: models.m.source: name the function too"),
        ("models/m.onnx", '"models\\net.onnx"', ":4: models.m.source: inside double quotes a backslash"),
        ("models/m.onnx", '"models\\m.onnx"', "use forward slashes"),
        ("models/m.onnx", "hf://owner/name/m.onnx", ":2: models.m.revision: a hub model can change."),
        ("models/m.onnx", "hf://o/n/m.onnx\n    revision: main", ":5: models.m.revision: 'main' can move."),
        ("m.onnx", "m.onnx\n    weights: w.pt", ":5: models.m.weights: this is for torch and tensorflow models only"),
        ("m.onnx", "m.onnx\n    deploy: x", ":5: models.m.deploy: 'x' is no engine of this model"),
        ("m.onnx", "m.onnx\n    inputs: {x: {shape: [-1, 8]}}", ":5: models.m.inputs.x.shape.0: an axis is a size"),
        ("engines:", "engine:", ":7: engine: there is no `engines`. Did you mean 'engines'?"),
        ("  e:", "  a;rm -rf b:", ":8: engines.a;rm -rf b: this name is unsafe"),
        ("  e:", "  ../e:", ":8: engines.../e: this name is unsafe"),
        ("  e:", "  NUL:", ":8: engines.NUL: Windows or DVC reserves"),
        ("  e:", "  E: {model: m}\n  e:", ":9: engines.e: this and 'E' are one folder"),
        ("  e:", "  e: {model: m}\n  e:", ":9: 'e:' is not valid YAML: found duplicate key"),
        ("    model: m", "\tmodel: m", "Replace the tab with spaces"),
        ("models:", "defaults: {model: m}\nmodels:", ":1: defaults.model: unknown key"),
    ],
)
def test_a_fault_gets_its_line_its_key_and_the_fix(project, old, new, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        load(project, GOOD.replace(old, new))


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BOMB + GOOD, "aliases expand"),
        ("a: &a [*a]\n" + GOOD, "aliases expand"),
        ("#" * (MAX_BYTES + 1), "is larger than"),
        ("a: " + "[" * 2000, "nested too deeply"),
        ("a: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        (GOOD.encode("utf-16"), "Save it as UTF-8"),
        ((GOOD + "# é").encode("latin-1"), ":12: this is not UTF-8"),
        ("", "expected `models:` and `engines:`"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_settings_is_refused(project, content, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        load(project, content)


def test_spaces_and_accents_in_paths_work(project):
    project.write("mes modèles/réseau 1.onnx", dense())
    project.write("mes données/é.npz", {"x": normal(4, 8)})
    project.single("onnx", "mes modèles\\réseau 1.onnx", data="mes données")
    assert project.entry()["samples"] == 4
