"""PaddlePaddle models: an inference model, or a layer."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path

from pipeline.sources.base import Framework, SourceSpec

PARAMETERS = ".pdiparams"


def program_of(path: Path) -> Path | None:
    """Return the program of an inference model, given one of its files or a folder with no other model."""
    stems = list(path.glob(f"*{PARAMETERS}")) if path.is_dir() else [path]
    if path.suffix == ".pdmodel" and path.is_file():
        return path
    if (
        len(stems) != 1
        or stems[0].suffix not in (".json", PARAMETERS)
        or not stems[0].with_suffix(PARAMETERS).is_file()
    ):
        return None
    return next((file for file in map(stems[0].with_suffix, (".json", ".pdmodel")) if file.is_file()), None)


class Paddle(SourceSpec):
    name = "paddle"
    module = "paddle"
    suffixes = (".pdmodel", PARAMETERS)
    own_settings = ("opset",)
    run_libraries = ("paddle", "paddle2onnx")  # paddle2onnx also reads the inputs of an inference model

    def framework(self) -> Framework:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No ccache found")
            return super().framework()

    def owns_object(self, model: object) -> bool:
        paddle = sys.modules.get("paddle")
        return paddle is not None and isinstance(model, paddle.nn.Layer)

    def owns_file(self, path: Path) -> bool:
        return program_of(path) is not None

    def companions(self, path: Path, setting: str) -> list[Path]:
        program = program_of(path) if setting == "source" and path.is_file() else None
        return [file for file in (program, program.with_suffix(PARAMETERS)) if file.is_file()] if program else [path]


SPEC = Paddle()
