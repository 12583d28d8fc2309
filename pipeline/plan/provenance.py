"""Trace an engine to what it was made from, for its manifest."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.data import interface, store
from pipeline.files import hash_json, with_replaced_files
from pipeline.plan import stamps
from pipeline.plan.key import Key
from pipeline.plan.layout import STAGES, Layout
from pipeline.results import Provenance

_UP_TO_BUILD = list(STAGES)[: list(STAGES).index("build") + 1]


@dataclass(frozen=True)
class Trace:
    hashes: dict[str, str]
    names: dict[str, Any]  # what the hashes stand for


def trace(
    origin: Provenance,
    model_files: Mapping[str, str],
    saved: Mapping[str, str],
    reference: store.Reference,
    settings: object,
    libraries: Mapping[str, str | None],
    code: object,
) -> Trace:
    """`model_files` has the hash of each file behind the source model, and `saved` of each that `save` wrote."""
    others = {os.path.normpath(path) for path in (origin.weights, origin.data) if path}
    own = {path: digest for path, digest in model_files.items() if os.path.normpath(path) not in others}
    hashes = {
        "source": hash_json([origin.source, origin.revision, own]),
        # Of the snapshot and the stored samples, so that they cover what a function or a hub supplies.
        "weights": hash_json({k: v for k, v in saved.items() if k not in (store.EXAMPLE, interface.FILE_NAME)}),
        "data": reference.facts.samples_hash,
        "settings": hash_json(settings),
        "toolchain": hash_json([libraries, code]),
    }
    return Trace(hashes, {**origin.model_dump(), "libraries": dict(libraries)})


def of_job(build: Key, layout: Layout) -> Trace:
    keys = {stage: key for stage in _UP_TO_BUILD if (key := Key.recorded(layout, stage, build.name_in(stage)))}
    source, data, model = keys["reference"].settings.source, keys["reference"].settings.data, str(build.model)
    assert source and data
    files = dict(sorted({path: digest for key in keys.values() for path, digest in key.files.items()}.items()))
    return trace(
        Provenance(source=source.source, revision=source.revision, weights=source.weights, data=data.data, files=files),
        keys["save"].files,
        with_replaced_files(saved := layout.output("save", model), stamps.files_of(saved)),
        store.Reference(layout.output("reference", model)),
        [key.settings.model_dump(mode="json", exclude_defaults=True) for key in keys.values()],
        dict(sorted({name: v for key in keys.values() for name, v in key.libraries.items()}.items())),
        [key.code for key in keys.values()],
    )
