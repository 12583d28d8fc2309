"""Turn a planned key into what a path is given."""

from pipeline.config.engine import BuildSettings
from pipeline.data.store import Reference
from pipeline.paths.recipe import Recipe
from pipeline.plan.key import Key


def of(key: Key, reference: Reference) -> Recipe:
    """The key must hold the build's settings."""
    settings = BuildSettings.model_validate({name: key.settings[name] for name in BuildSettings.model_fields})
    # RTX needs a GPU for some builds, and its engines are portable all the same.
    portable = settings.backend == "rtx" and settings.path in ("onnx", "network")
    return Recipe(
        key.name,
        key.settings["precision"],
        settings,
        reference.with_output_axes(),
        reference.ranges,
        None if portable else key.gpu,
        {"plan": key.digest},
    )
