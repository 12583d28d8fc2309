"""Say whether a change to our code can change what a stage writes.

python -m scripts.revisions                   list the parts that the change reaches
python -m scripts.revisions --bump [PART...]  users rerun the jobs of these parts (default: all that it reaches)
python -m scripts.revisions --same-results    users rerun nothing, as for a refactoring or a message on the terminal
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from pipeline import paths, registry, sources
from pipeline.dependencies import imports
from pipeline.files import hash_file, hash_json, read_json_object, write_json
from pipeline.runtime.manifest import FRAMEWORK_RUNNERS
from pipeline.user.modules import PIPELINE
from pipeline.user.python_hash import hash_source
from pipeline.workflow import revisions
from pipeline.workflow.declarations import STEPS

FINGERPRINTS = Path(__file__).with_name("fingerprints.json")
# These start stages and hold the version, and lead to all else. They write into no output.
_NOT_FOLLOWED = ("__init__.py", "version.py", "stages/command.py")
# What a file loads by name, where no import shows it.
_ALSO_LOADS = {
    "backends/__init__.py": ["backends/*.py"],
    "graph/rewrites/base.py": [
        f"{place.partition(':')[0].replace('.', '/')}.py" for place in registry.REWRITES.values()
    ],
    "workflow/job.py": ["workflow/running.py"],  # which starts it
    "paths/__init__.py": ["paths/*/__init__.py"],
    "sources/__init__.py": ["sources/*/__init__.py"],
    "tasks/__init__.py": ["tasks/*.py"],
    "runtime/framework_engine.py": [f"runtime/{runner}.py" for runner in FRAMEWORK_RUNNERS.values()],
    "runtime/engine.py": ["graph/stand_in.py"],
    "data/gpu_images.py": ["data/resize.cu"],
    "report/page.py": ["report/page.html"],
}


def parts() -> list[str]:
    """Return the modules that keys name."""
    return [
        *dict.fromkeys(step.work for step in STEPS.values()),
        *(source.work for source in sources.every()),
        *(path.work for path in paths.every()),
        "pipeline.checks.boxes",
        "pipeline.detection.coco",
        "pipeline.report.triton_model",
    ]


def _files_of(name: str, root: Path) -> set[str]:
    """Return the files that importing a dotted name runs."""
    steps = name.split(".")[1:] if name.startswith("pipeline.") else []
    stems = ("/".join(steps[: count + 1]) for count in range(len(steps)))
    return {file for stem in stems for file in (f"{stem}.py", f"{stem}/__init__.py") if (root / file).is_file()}


def reach(root: Path = PIPELINE) -> dict[str, set[str]]:
    """Return the files that each part can run."""
    loads: dict[str, set[str]] = {}
    found = {}
    for part in parts():
        reached = list(_files_of(part, root))
        for file in reached:
            if file not in loads:
                names = imports.read_outline(root / file)["imports"] if file.endswith(".py") else ()
                by_name = {
                    f.relative_to(root).as_posix() for glob in _ALSO_LOADS.get(file, ()) for f in root.glob(glob)
                }
                loads[file] = by_name.union(*(_files_of(name, root) for name in names)).difference(_NOT_FOLLOWED)
            reached += loads[file].difference(reached)
        found[part] = set(reached)
    return found


def _fingerprints(files: set[str], root: Path) -> dict[str, str]:
    return {
        file: (hash_source((root / file).read_bytes()) if file.endswith(".py") else hash_file(root / file))[:16]
        for file in sorted(files)
    }


def undeclared(root: Path = PIPELINE) -> dict[str, list[str]]:
    """Return each part whose files have changed since this script last ran, with those files."""
    reached, recorded = reach(root), read_json_object(FINGERPRINTS)
    changed = {f for f, now in _fingerprints(set().union(*reached.values()), root).items() if recorded.get(f) != now}
    return {part: sorted(files & changed) for part, files in reached.items() if files & changed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    decision = parser.add_mutually_exclusive_group()
    decision.add_argument("--bump", nargs="*", metavar="PART")
    decision.add_argument("--same-results", action="store_true")
    options, changed = parser.parse_args(), undeclared()
    if options.bump is None and not options.same_results:
        sys.exit("\n".join(f"{part}: {', '.join(files)}" for part, files in changed.items()) or 0)
    if unknown := set(options.bump or ()) - set(parts()):
        parser.error(f"{min(unknown)} is no part. Choose from: {', '.join(parts())}")
    bumped = () if options.same_results else options.bump or changed
    now, old = _fingerprints(set().union(*reach().values()), PIPELINE), read_json_object(revisions.FILE)
    # A hash and not a counter, so that two branches never give one revision to different code.
    new = {p: hash_json([p, old.get(p), now])[:12] if p in bumped or p not in old else old[p] for p in parts()}
    write_json(revisions.FILE, new)
    write_json(FINGERPRINTS, now)


if __name__ == "__main__":
    main()
