"""Trace an engine to what it was made from, for its manifest."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.config import locations
from pipeline.data import interface, store
from pipeline.files import absolute, hash_json, with_replaced_files
from pipeline.results import Provenance
from pipeline.user import modules
from pipeline.workflow import stamps
from pipeline.workflow.declarations import STEPS
from pipeline.workflow.key import Key, planned
from pipeline.workflow.workspace import Workspace

_UP_TO_BUILD = list(STEPS)[: list(STEPS).index("build") + 1]


@dataclass(frozen=True)
class Lineage:
    hashes: dict[str, str]
    names: dict[str, Any]  # what the hashes stand for


def of_build(build: Key, workspace: Workspace) -> Lineage:
    keys = {stage: key for stage in _UP_TO_BUILD if (key := workspace.recorded(stage, build.name_in(stage)))}
    source, data = planned(keys["reference"].settings.source), planned(keys["reference"].settings.data)
    shown = functools.partial(_shown, workspace.root)
    files = {shown(path): digest for key in keys.values() for path, digest in key.files.items()}
    weights, samples = (path and shown(path) for path in (source.weights, data.data))
    origin = Provenance(
        source=shown(source.source),
        revision=source.revision,
        weights=weights,
        data=samples,
        files=dict(sorted(files.items())),
    )
    model_files = {shown(path): digest for path, digest in keys["save"].files.items()}
    saved = with_replaced_files(folder := workspace.output("save", str(build.model)), stamps.files_of(folder))
    libraries = dict(
        sorted({name: version for key in keys.values() for name, version in key.libraries.items()}.items())
    )
    hashes = {
        "plan": replace(build, name="", model=None).planned_digest,
        "source": hash_json([origin.source, origin.revision, _without(model_files, weights, samples)]),
        # Of the snapshot and the stored samples, so that they cover what a function or a hub supplies.
        "weights": hash_json(_without(saved, store.EXAMPLE, store.BEHAVIOUR, interface.FILE_NAME)),
        "data": store.Reference(workspace.output("reference", str(build.model))).facts.samples_hash,
        "settings": hash_json([key.settings.model_dump(mode="json", exclude_defaults=True) for key in keys.values()]),
        "toolchain": hash_json([libraries, [key.code for key in keys.values()]]),
    }
    return Lineage(hashes, {**origin.model_dump(), "libraries": libraries})


def _without(hashes: Mapping[str, str], *names: str | None) -> dict[str, str]:
    return {name: digest for name, digest in hashes.items() if name not in names}


def _shown(root: Path, text: str) -> str:
    """A file outside the repository goes by its name alone, so that no path of this machine reaches the manifest."""
    if locations.hub_model(text):
        return text
    path = absolute(root / text)
    return Path(os.path.relpath(path, root)).as_posix() if path.is_relative_to(modules.repository(root)) else path.name
