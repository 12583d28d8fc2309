import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from integration.test_params import GOOD
from ruamel.yaml import YAML
from support import REPOSITORY

from pipeline.config import schema
from pipeline.config.fields import name_problem
from pipeline.errors import SettingsError
from pipeline.project import params


@given(st.text(max_size=12) | st.text("aZ0._- /;$", max_size=6))
def test_an_accepted_name_is_one_plain_word(name):
    if name_problem(name) is None:
        assert not set(name) & set(" \t\n/\\;$&|'\"`@:*?<>") and name[0] not in ".-" and name.isascii()


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.sampled_from(["", "m", "a.py:f", "fp16"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["min", "opt", "batch", "shape", "size", "values", "tf32", "x"]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


@given(
    st.sampled_from(["dims", "inputs", "images", "args", "outputs", "source", "build", "validate", "repair"]), VALUES
)
def test_any_value_is_taken_or_refused_with_a_line(tmp_path_factory, key, value):
    data = YAML(typ="safe").load(GOOD)
    (data["engines"]["e"] if key in ("build", "validate", "repair") else data["models"]["m"])[key] = value
    path = tmp_path_factory.getbasetemp() / "params.yaml"
    YAML().dump(data, path)
    try:
        assert list(params.load(path).engines) == ["e"]
    except SettingsError as error:
        assert re.search(r"params\.yaml:\d+: (models\.m|engines\.e)", str(error))


def test_the_published_schema_is_current_and_strict():
    published = json.loads((REPOSITORY / "docs/params.schema.json").read_text())
    assert published.keys() == schema.json_schema().keys()
    assert {name: list(part.get("properties", ())) for name, part in published["$defs"].items()} == {
        name: list(part.get("properties", ())) for name, part in schema.json_schema()["$defs"].items()
    }, "run `make generated`"
    for path in (REPOSITORY / "params.yaml", *REPOSITORY.glob("examples/*/params.yaml")):
        jsonschema.validate(YAML(typ="safe").load(path), published)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(YAML(typ="safe").load(GOOD.replace("precision", "precison")), published)
