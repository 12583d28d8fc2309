"""What a change to code reruns: ours through its revision, and the user's through a hash that ignores comments."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support import REPOSITORY

from pipeline.user import python_hash
from pipeline.user.python_hash import hash_source
from scripts import revisions

DRIVERS = ("api/", "cli/", "doctor/", "fleet/", "project/", "stages/", "config/", "backend.py", "version.py", "__")
ONLY_IN_COMMANDS = {
    "git.py",
    "graph/text.py",
    "paths/onnx/static_shapes.py",
    "apps/attaching.py",
    "apps/judging.py",
    "apps/module_engine.py",
    "apps/warming.py",
}
ONLY_IN_COMMANDS |= {"workflow/planning.py", "workflow/revisions.py", "workflow/rules.py"}


def test_each_change_to_a_stages_code_has_been_declared():
    assert not revisions.undeclared(), revisions.__doc__


def test_every_file_that_a_stage_could_run_belongs_to_a_part():
    root = REPOSITORY / "pipeline"
    files = {file.relative_to(root).as_posix() for file in root.rglob("*.py")}
    left = files.difference(*revisions.reach().values())
    assert {file for file in left if not file.startswith(DRIVERS)} == ONLY_IN_COMMANDS


def test_a_changed_comment_needs_no_declaration_and_a_changed_manifest_does(tmp_path):
    root = shutil.copytree(REPOSITORY / "pipeline", tmp_path / "pipeline", ignore=shutil.ignore_patterns("__pycache__"))
    before = revisions.undeclared(root)
    (root / "files.py").write_text("# A comment.\n" + (root / "files.py").read_text("utf-8"), "utf-8")
    assert revisions.undeclared(root) == before
    file = root / "workflow/provenance.py"
    file.write_text(file.read_text("utf-8").replace('"toolchain"', '"tools"'), "utf-8")
    assert [p for p, files in revisions.undeclared(root).items() if "workflow/provenance.py" in files] == [
        "pipeline.workflow.steps.build",
        "pipeline.workflow.steps.validate",
    ]


SOURCE = """
import torch
class Net(torch.nn.Module):
    def forward(self, x, *, k=2, **rest):
        print(f"{x!r:>{k}} é {k:.2f}" u"\\U0001fae8", {**rest, None: ...}, x[1:, ::2])
        try:
            return [y * 1.0 for y in x if y] or (lambda: b"a")
        except ValueError as error:
            match error:
                case {"a": [1, *more]}: return more
"""


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("import torch", '"""A model."""\nimport torch  # for Module', True),
        ("**rest):\n", "**rest):\n        'Run it.'\n\n", True),
        ("\n", "\r\n", True),
        ("k=2", "k = (2)", True),
        ("k=2", "k=2.0", False),
        ("k=2", "k='2'", False),
        ("x[1:, ::2]", "x[:1, ::2]", False),
        ("**rest, None: ...", "None: ..., **rest", False),
        ("**rest):\n", "**rest):\n        # type: (Tensor) -> int\n", False),
    ],
)
def test_only_what_can_change_a_result_changes_the_hash(old, new, same):
    assert old in SOURCE
    assert (hash_source(SOURCE.replace(old, new).encode()) == hash_source(SOURCE.encode())) == same


def test_docstrings_count_in_a_file_that_reads_them():
    assert hash_source(b"'a'\nprompt = __doc__") != hash_source(b"'b'\nprompt = __doc__")


def test_the_hash_is_the_same_on_every_python():
    """The constant pins it for whichever Python runs the tests; those that pyenv has are asked too."""
    assert hash_source(SOURCE.encode()).startswith("9eadb8d5dbd70ed8")
    script = f"import runpy; print(runpy.run_path({python_hash.__file__!r})['hash_source']({SOURCE.encode()!r}))"
    for python in Path.home().glob(".pyenv/versions/3.1[0-9].*/bin/python"):
        assert subprocess.check_output([python, "-I", "-c", script], text=True).strip() == hash_source(SOURCE.encode())
