"""What a reviewer reads, and the formats that teams store."""

import json
import os
import shutil
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from support import DATA, GOOD, dense, normal

from pipeline.errors import PipelineError
from pipeline.files import hash_file, read_json
from pipeline.report import metrics, page, publish, summary
from pipeline.results import EngineMetrics

X = normal(4, 8)
MARKUP = '<img src=x onerror="document.title=1">{{ 7*7 }} ``` | \\| **b** [a](b) </style><script>alert(1)</script>'


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def from_a_gpu(text="x"):
    """Return entries that an H200 measured, with a user's text in each place that can hold any."""
    engines = read_json(DATA / "metrics-1-gpu.json")["engines"]
    entry = next(iter(engines.values()))
    timing = entry["timings"].popitem()[1]
    entry["timings"][text] = {**timing, "slowest_layers": [{"name": text, "ms": 0.01}]}
    entry |= {"status": "failed", "reason": text, "warnings": [text], "fp32_nodes": [{"name": text, "reason": text}]}
    entry["provenance"] |= {"source": text, "files": {text: "0" * 64}}
    return {name: EngineMetrics.model_validate(entry) for name, entry in engines.items()}


def test_users_text_stays_text():
    plain, marked = (Parsed(page.render(publish.TEMPLATE, from_a_gpu(text), False)) for text in ("x", MARKUP))
    assert marked.tags == plain.tags and marked.text.count(MARKUP) >= 8
    markdown = MarkdownIt().enable("table")
    plain, marked = (Parsed(markdown.render(summary.render(from_a_gpu(text), False))) for text in ("x", MARKUP))
    assert marked.tags == plain.tags and marked.text.count(MARKUP) == 2


def reports(project):
    return [
        (project.root / "reports" / name).read_text("utf-8")
        for name in ("index.html", "summary.md", "plots/error.json")
    ]


def test_every_report_is_marked_stale_by_a_new_plan_or_a_rerun(project):
    project.single("onnx", dense(), {"x": X})
    project.update("package")
    fresh = reports(project)
    verdict = "passed on a GPU" if GOOD == "passed" else "built, but not run on a GPU"
    assert (
        f"The engine {verdict}" in fresh[0] and f"The engine {verdict}" in fresh[1] and " stale" not in "".join(fresh)
    )
    project.single("onnx", dense(), {"x": X}, {"validate": {"max_error": 0.1}})
    project.update("save")
    assert (
        project.metrics["stale"]
        and ["is stale" in text or "(stale)" in text for text in reports(project)] == [True] * 3
    )
    project.update("package")
    assert not project.metrics["stale"] and not (project.root / "artifacts/package.stale").exists()
    shutil.rmtree(project.engine_folder())
    project.update("build")
    assert project.metrics["stale"] and not (project.root / "artifacts/package").exists()


def test_the_manifest_traces_an_engine_to_each_thing_that_made_it(project):
    def hashes(weight=None, x=X, **engine):
        project.single("onnx", dense(weight), {"x": x}, engine)
        project.update("build")
        return project.manifest().hashes

    def differing(**change):
        return {name for name, digest in hashes(**change).items() if digest != first[name]}

    first, made = hashes(), project.manifest().provenance
    assert made["files"] == {name: hash_file(project.root / name) for name in ("models/data.npz", "models/m.onnx")}
    assert (made["source"], made["data"]) == ("models/m.onnx", "models/data.npz")
    assert {"onnx", "onnxsim", "tensorrt_rtx"} <= set(made["libraries"])
    assert differing(weight=normal(8, 4, seed=1)) == {"engine", "onnx", "source", "weights"}
    assert differing(x=X + 1) - {"engine"} == {"data"}
    assert differing(build={"optimization_level": 0}) - {"engine"} == {"settings", "plan"}


def test_metrics_of_the_first_release_open_whole_and_newer_ones_are_refused(project):
    path = project.write("reports/metrics.json", (DATA / "metrics-1.json").read_text("utf-8"))
    stored = read_json(path)
    publish.write(path.parent, metrics.read_current(path, stored["plan"]))
    assert all("digits-keras-fp16" in text for text in reports(project))
    project.single("onnx", dense())
    project.update("save")
    assert project.metrics == {**stored, "stale": True}
    project.write("reports/metrics.json", newer := json.dumps({**stored, "format_version": 2}))
    with pytest.raises(PipelineError, match=r"metrics.json has format version 2.*Upgrade"):
        project.update()
    assert path.read_text() == newer


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_in_a_browser(width, tmp_path):
    from playwright.sync_api import sync_playwright

    publish.write(tmp_path, from_a_gpu(MARKUP + "x" * 300))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))
        tab, requests = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(url := (tmp_path / "index.html").as_uri())
        for closed in tab.locator("summary").all():
            closed.click()
        assert requests == [url] and tab.title().startswith("1 of 4 engines failed")
        assert tab.get_by_text("Recommended:").first.evaluate("e => e.getBoundingClientRect().bottom + scrollY") < 400
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert tab.locator(".plot .dot").count() >= 3 and tab.locator("dd", has_text=MARKUP).is_visible()


def test_a_users_own_summary_is_never_overwritten(project, capsys):
    own = project.write("reports/summary.md", "Mine")
    project.single("onnx", dense())
    project.update()
    assert own.read_text() == "Mine" and "is left alone" in capsys.readouterr().err
