"""The JSON Schema of `params.yaml`, for editors. `python -m pipeline.config.schema` prints it."""

import ast
import inspect
import itertools
import json
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, Field

from pipeline.config.engine import EngineOptions, EngineSettings
from pipeline.config.fields import Section
from pipeline.config.model import ModelSettings
from pipeline.config.release import Gate, Package, Target


class _File(BaseModel, title="trt-pipeline params.yaml"):
    """Other top-level keys belong to your own stages."""

    defaults: EngineOptions = EngineOptions()
    models: Annotated[dict[str, ModelSettings], Field(min_length=1)]
    engines: Annotated[dict[str, EngineSettings], Field(min_length=1)]
    targets: dict[str, Target] = Field(default_factory=dict)
    gate: Gate = Gate()
    package: Package = Package()


def json_schema() -> dict[str, Any]:
    schema = _File.model_json_schema()
    for section in _sections(Section):
        properties = schema["$defs"].get(section.__name__, {}).get("properties", {})
        for name, text in _field_docstrings(section):
            properties.get(section.model_fields[name].alias or name, {})["description"] = text
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _sections(base: type[Section]) -> set[type[Section]]:
    return {found for section in base.__subclasses__() for found in (section, *_sections(section))}


def _field_docstrings(section: type[Section]) -> Iterator[tuple[str, str]]:
    """pydantic can read these itself, but does so on import, which every `plan` would wait for."""
    for kind in (kind for kind in reversed(section.__mro__) if issubclass(kind, Section)):
        (definition,) = ast.parse(inspect.getsource(kind)).body
        for field, after in itertools.pairwise(ast.iter_child_nodes(definition)):
            match field, after:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    yield name, text


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
