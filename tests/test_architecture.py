import ast
import re
import sys

from support import REPOSITORY, shell

LAYERS = [
    "__main__",
    "cli",
    "stages",
    "plan",
    "report",
    "paths",
    "precision",
    "checks",
    "sources",
    "data",
    "engine",
    "graph",
    "user",
    "config",
    "runtime",
]
SHARED = ["console", "files", "errors"]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_layers():
    order = [*LAYERS, *SHARED, "__init__", "__version__"]
    for file in (REPOSITORY / "pipeline").rglob("*.py"):
        own = order.index(file.relative_to(REPOSITORY / "pipeline").parts[0].removesuffix(".py"))
        for name in imports(file):
            assert not name.startswith("tensorrt"), f"{file} must get TensorRT from runtime/trt.py"
            if name.startswith("pipeline."):
                assert order.index(name.split(".")[1]) >= own, f"{file} imports {name}"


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
