"""What a reviewer reads, and the formats that teams store."""

import os
import shutil
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from support import DATA

from pipeline.files import read_json
from pipeline.report import page, publish, summary
from pipeline.results import EngineMetrics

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
