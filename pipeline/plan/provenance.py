"""Trace an engine to what it was made from, for its manifest."""

from __future__ import annotations

import os
from typing import Any

from pipeline.data import interface, store
from pipeline.files import hash_json
from pipeline.plan import stamps
from pipeline.plan.key import Key
from pipeline.plan.layout import STAGES, Layout

_UP_TO_BUILD = list(STAGES)[: list(STAGES).index("build") + 1]


def trace(build: Key, layout: Layout) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the hashes, and the names that they stand for."""
    keys = {stage: key for stage in _UP_TO_BUILD if (key := Key.recorded(layout, stage, build.name_in(stage)))}
    files = dict(sorted({path: digest for key in keys.values() for path, digest in key.files.items()}.items()))
    libraries = dict(sorted({name: v for key in keys.values() for name, v in key.libraries.items()}.items()))
    named = {key: keys["reference"].settings[key] for key in ("source", "revision", "weights", "data")}
    others = {os.path.normpath(named[key]) for key in ("weights", "data") if named[key]}
    code = {path: digest for path, digest in keys["save"].files.items() if os.path.normpath(path) not in others}
    saved = stamps.files_of(layout.output("save", str(build.model)))
    hashes = {
        "source": hash_json([named["source"], named["revision"], code]),
        # Of the snapshot and the stored samples, so that they cover what a function or a hub supplies.
        "weights": hash_json({k: v for k, v in saved.items() if k not in (store.EXAMPLE, interface.FILE_NAME)}),
        "data": store.Reference(layout.output("reference", str(build.model))).facts.samples_hash,
        "settings": hash_json([key.settings for key in keys.values()]),
        "toolchain": hash_json([libraries, [key.code for key in keys.values()]]),
    }
    return hashes, {**named, "files": files, "libraries": libraries}
