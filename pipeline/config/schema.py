"""The JSON Schema of `params.yaml`, for editors. `python -m pipeline.config.schema` prints it."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, Field

from pipeline.config.engine import Engine, EngineOptions
from pipeline.config.model import Model
from pipeline.config.release import Gate, Package, Target


class _File(BaseModel, title="trt-pipeline params.yaml"):
    """Other top-level keys belong to your own stages."""

    defaults: EngineOptions = EngineOptions()
    models: Annotated[dict[str, Model], Field(min_length=1)]
    engines: Annotated[dict[str, Engine], Field(min_length=1)]
    targets: dict[str, Target] = Field(default_factory=dict)
    gate: Gate = Gate()
    package: Package = Package()


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **_File.model_json_schema()}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
