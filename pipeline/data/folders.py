"""Find the sample files that `data` names. This opens none of them, so `plan` can use it."""

from __future__ import annotations

from pathlib import Path

from pipeline.config import locations
from pipeline.config.model import DataSettings, Images
from pipeline.errors import BadSetting
from pipeline.files import visible_files

ARRAY_SUFFIXES = (".npz", ".npy")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
JPEG_DECODER = "nvidia-nvimgcodec-cu13"  # the package of the `images` extra
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3")
_TABLE_SUFFIXES = (".tsv", ".csv", ".jsonl")
# Text comes last, as transcripts and notes lie beside other samples, and tables of labels beside text.
_FOR_A_PROCESSOR = ("images", IMAGE_SUFFIXES), ("audio", AUDIO_SUFFIXES), ("text", (".txt",)), ("text", _TABLE_SUFFIXES)
_NOT_SAMPLES = (*_TABLE_SUFFIXES, ".txt", ".md", ".json", ".xml", ".yaml", ".yml", ".dvc", ".db", ".ini", ".py")


def for_a_processor(settings: DataSettings, root: Path = Path()) -> tuple[str, list[Path]] | None:
    """Return the kind and the files of samples that only a model's own tokenizer or processor can make arrays of."""
    if not settings.data or settings.images or locations.function(settings.data):
        return None
    path = root / settings.data
    return by_kind(visible_files(path) if path.is_dir() else [path])


def by_kind(files: list[Path]) -> tuple[str, list[Path]] | None:
    if any(file.suffix.lower() in ARRAY_SUFFIXES for file in files):
        return None
    kinds = ((kind, [f for f in files if f.suffix.lower() in suffixes]) for kind, suffixes in _FOR_A_PROCESSOR)
    return next(((kind, found) for kind, found in kinds if found), None)


def sample_files(settings: DataSettings, root: Path = Path()) -> list[Path]:
    """Return the images where `images` is set, and otherwise the array files. `data` is relative to `root`."""
    path = root / str(settings.data)
    files = visible_files(path) if path.is_dir() else [path]
    arrays, images = ([f for f in files if f.suffix.lower() in kind] for kind in (ARRAY_SUFFIXES, IMAGE_SUFFIXES))
    if found := images if settings.images else arrays:
        return found
    if settings.images:
        raise BadSetting(("data",), f"{settings.data} holds no images ({', '.join(IMAGE_SUFFIXES)}). Correct the path.")
    if images:
        raise BadSetting(
            ("images",),
            "say how the images become an input, as in training. For example:\n"
            "    images: {size: [224, 224], resize: crop, layout: nchw, scale: 0.00392156863}\n"
            f"It needs {Images.described(Images.NEEDED)}.",
        )
    raise BadSetting(
        ("data",),
        f"{settings.data} holds no samples. Give .npz or .npy files, images, or file.py:function. Only a hub model "
        f"reads text (.txt, with a sample on each line, {', '.join(_TABLE_SUFFIXES)}) "
        f"and audio ({', '.join(AUDIO_SUFFIXES)}).",
    )


def left_out(settings: DataSettings) -> str | None:
    """Describe the files of a `data` folder that are not read as samples, apart from notes and annotations."""
    if not (settings.data and (folder := Path(settings.data)).is_dir()):
        return None
    kind, _ = by_kind(files := visible_files(folder)) or ("", [])
    taken = (
        IMAGE_SUFFIXES if settings.images else next((own for k, own in _FOR_A_PROCESSOR if k == kind), ARRAY_SUFFIXES)
    )
    others = [file for file in files if file.suffix.lower() not in (*taken, *_NOT_SAMPLES)]
    if not others:
        return None
    kinds = ", ".join(sorted({file.suffix.lower() or "no suffix" for file in others}))
    return (
        f"{len(others)} files in {settings.data} are left out ({kinds}), such as {others[0].relative_to(folder)}. "
        f"Samples are read from {', '.join(taken)}: convert them, or load them in a `data` function."
    )
