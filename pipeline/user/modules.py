"""Where the user's modules are looked for. The plan and the stages share these rules."""

import functools
import os
import site
import sysconfig
from pathlib import Path

from pipeline.config.locations import Function

PIPELINE = Path(__file__).resolve().parents[1]
IMPORTERS = {"importlib", "importlib_metadata", "_frozen_importlib", "_frozen_importlib_external", "pkg_resources"}
WEIGHT_SUFFIXES = (
    ".pt",
    ".pth",
    ".ts",
    ".ckpt",
    ".bin",
    ".safetensors",
    ".h5",
    ".hdf5",
    ".keras",
    ".pb",
    ".tflite",
    ".onnx",
)


def repository(root: Path) -> Path:
    """Return the top of the git or DVC repository that holds a project, or else the project's folder."""
    tops = (
        folder for folder in (root, *root.parents) if (folder / ".git").exists() or (folder / ".dvc/config").exists()
    )
    return next(tops, root)


def module_name(file: Path) -> tuple[Path, str]:
    """Return the folder that a file is imported from, and its dotted name there."""
    folder, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder, parts = folder.parent, [folder.name, *parts]
    return folder, ".".join(parts)


def search_path(root: Path, functions: list[Function]) -> list[Path]:
    """Return the folders put first on `sys.path`: each source file's, the project's and the repository's."""
    folders = []
    for function in functions:
        if function.in_file:
            file = (root / function.module).resolve()
            folders += [module_name(file)[0], file.parent]
    top = repository(root)
    return [folder for folder in dict.fromkeys([*folders, root, top, top / "src"]) if folder.is_dir()]


@functools.cache
def _library_folders() -> tuple[Path, ...]:
    paths = sysconfig.get_paths()
    folders = [*(paths[key] for key in ("stdlib", "platstdlib", "purelib", "platlib")), site.getusersitepackages()]
    # `pip install --target` fills any folder of PYTHONPATH.
    folders += [f for f in os.environ.get("PYTHONPATH", "").split(os.pathsep) if f and any(Path(f).glob("*.dist-info"))]
    return (*(Path(folder).resolve() for folder in folders), PIPELINE)


def is_installed(path: Path) -> bool:
    """Whether a file belongs to Python, to an installed library or to trt-pipeline, and so is not the user's."""
    return any(part in ("site-packages", "dist-packages") for part in path.parts) or any(
        path.is_relative_to(folder) for folder in _library_folders()
    )
