import ast
import graphlib
import itertools
import re
import sys
from collections import Counter

import pytest
from support import REPOSITORY, shell

from pipeline import backends, paths, registry, sources

LAYERS = """
__main__ __init__ cli backend doctor fleet api stages project report workflow dependencies validation paths speed
precision checks sources apps tasks detection data building graph user config runtime backends
results git console files errors registry version
"""
SOURCES = sorted((REPOSITORY / "pipeline").rglob("*.py"))


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_layers():
    order = LAYERS.split()
    for file in SOURCES:
        own = order.index(file.relative_to(REPOSITORY / "pipeline").parts[0].removesuffix(".py"))
        for name in imports(file):
            assert not name.startswith("tensorrt"), f"{file} must get TensorRT from runtime/trt.py"
            if name.startswith("pipeline."):
                assert order.index(name.split(".")[1]) >= own, f"{file} imports {name}"


def test_no_modules_import_each_other_in_a_cycle():
    files = {".".join(f.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): f for f in SOURCES}
    homes = {
        module: {name if name in files else name.rpartition(".")[0] for name in imports(f)}
        for module, f in files.items()
    }
    assert "pipeline.paths" in homes["pipeline.workflow.job"] and homes["pipeline.paths"]
    graphlib.TopologicalSorter(homes).prepare()


def test_each_class_name_means_one_thing():
    trees = (ast.parse(file.read_text(encoding="utf-8")) for file in SOURCES)
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def compared_texts(tree):
    """Yield each string that code compares something with, or uses to choose from a table."""
    for node in ast.walk(tree):
        parts = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        parts += [node.value] if isinstance(node, ast.MatchValue) else []
        parts += node.keys if isinstance(node, ast.Dict) and len(node.keys) > 1 else []
        for part in parts:
            for item in getattr(part, "elts", [part]):
                if isinstance(item, ast.Constant):
                    yield item.value, node


def test_only_its_own_package_compares_the_name_of_a_backend_a_path_or_a_source():
    seams = {"backends": registry.BACKENDS, "paths": registry.PATHS, "sources": registry.SOURCES}
    titles = {backend.title for backend in backends.every()}
    found = set()
    for file in SOURCES:
        place = file.relative_to(REPOSITORY / "pipeline")
        own = {name for name in seams.get(place.parts[0], ()) if name.replace("-", "_") in place.with_suffix("").parts}
        names = {*itertools.chain(*seams.values()), *titles} - own
        for text, node in compared_texts(ast.parse(file.read_text(encoding="utf-8"))):
            if text in names and (
                not isinstance(node, ast.Dict)
                or sum(k.value in names for k in node.keys if isinstance(k, ast.Constant)) > 1
            ):
                found.add((place.as_posix(), text))
    assert {(file, text) for file, text in found if file != "registry.py"} == {
        ("runtime/manifest.py", "torch-tensorrt"),  # a server has only the runtime, so this table names the runners
        ("runtime/manifest.py", "tf-trt"),
        ("doctor/facts.py", "TensorRT"),  # the list of libraries to try
        ("doctor/facts.py", "TensorRT-RTX"),
        ("doctor/probe.py", "torch"),  # the library, and not the source
        ("doctor/rules.py", "torch"),
        ("apps/fingerprint.py", "torch"),
        ("paths/tf_trt/converter.py", "tensorflow"),  # libraries, in the manifest's toolchain
        ("paths/tf_trt/converter.py", "tensorrt"),
    }


@pytest.mark.parametrize("seam", [backends, paths, sources])
def test_each_registered_name_has_a_complete_declaration(seam):
    for spec in seam.every():
        assert seam.named(spec.name) is spec
        assert [name for name in type(spec).__base__.__annotations__ if not hasattr(spec, name)] == []


def test_the_runtime_needs_only_numpy_and_cuda_bindings():
    script = (
        "import sys, numpy, cuda.bindings.driver; old = set(sys.modules); "
        "from pipeline.runtime import *; print(*set(sys.modules) - old)"
    )
    loaded = {name.partition(".")[0] for name in shell(sys.executable, "-c", script, cwd=REPOSITORY).split()}
    assert loaded - set(sys.stdlib_module_names) - {"numpy"} == {"pipeline"}


def test_planning_imports_nothing_heavy():
    script = "import sys, pipeline.stages.plan; print(*sys.modules)"
    assert not {"numpy", "cuda", "onnx", "jinja2", "rich"} & set(
        shell(sys.executable, "-c", script, cwd=REPOSITORY).split()
    )


def test_links_in_the_docs_lead_somewhere():
    for page in (REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page} links to {link}"


def test_the_docs_show_the_benchmarks_results():
    script = (
        "from benchmarks import table; assert all(p.read_text('utf-8') == t for p, t in table.updated_pages().items())"
    )
    assert shell(sys.executable, "-c", script, cwd=REPOSITORY) == ""


def test_help_imports_nothing_heavy_for_any_command():
    script = (
        "import sys, contextlib, pipeline.cli\n"
        "for name in 'init status bisect fleet doctor convert infer inspect cache'.split():\n"
        "    sys.argv = ['trt-pipeline', name, '--help']\n"
        "    with contextlib.suppress(SystemExit): pipeline.cli.main()\n"
        "print('\\n', *sys.modules)"
    )
    *text, loaded = shell(sys.executable, "-c", script, cwd=REPOSITORY).splitlines()
    assert sum(line.startswith("usage: trt-pipeline") for line in text) == 9
    assert not {"numpy", "onnx", "pydantic", "rich", "dvc", "ray"} & set(loaded.split())


def test_nothing_needs_posix_or_a_shell():
    posix = (
        r"\b(fcntl|termios|pwd|grp|preexec_fn|pass_fds|import resource)\b|signal\.SIG(KILL|ALRM|HUP|USR)"
        r"|os\.(fork|wait\d|get[eup]*[ug]id|setsid|killpg|mkfifo|uname|symlink|sched_\w+|O_NONBLOCK)\b|[\"']/(tmp|dev|proc)"
    )
    only_names_them = (
        REPOSITORY / "pipeline/dependencies/tracer.py"
    )  # to know them when the user's code calls or reads them
    for file in set(SOURCES) - {only_names_them}:
        for line in file.read_text(encoding="utf-8").splitlines():
            assert not re.search(posix, line) or "hasattr(os, " in line, f"{file}: {line}"
    commands = re.findall("cmd: (.+)", (REPOSITORY / "pipeline/cli/template/dvc.yaml").read_text())
    assert len(commands) == 13
    assert all(re.fullmatch(r"python -m [\w. -]+(\$\{key\})?", command) for command in commands)


def test_a_console_without_unicode_gets_a_message_and_no_traceback():
    script = "from pipeline.console import run_command; run_command(lambda: print('1 \\u2192 2'))"
    assert shell(sys.executable, "-c", script, cwd=REPOSITORY, PYTHONIOENCODING="cp1252") == "1 \\u2192 2\n"
