"""The layer API: a function of the user's fills the network from the model's weights."""

from __future__ import annotations

from pipeline.config.build import Build, BuildSettings
from pipeline.config.engine import EngineSettings
from pipeline.config.model import ModelSettings
from pipeline.errors import BadSetting
from pipeline.paths.base import PathSpec


class Network(PathSpec):
    name = "network"
    uses_source = True
    portable = True
    precisions = ("fp32", "fp16")
    options = frozenset(Build.model_fields) - {"tune", "refit", "strip_weights"}  # these need an ONNX graph
    takes_plugins = True
    own_settings = ("network",)

    def check(self, engine: EngineSettings, model: ModelSettings) -> None:
        if not engine.network:
            raise BadSetting(("path",), "name the function that adds the layers, as in `network: models/net.py:fill`.")
        super().check(engine, model)

    def functions(self, settings: BuildSettings) -> dict[str, str]:
        return {"network": str(settings.network)}


SPEC = Network()
