"""Draw the main ratios of results.json as an SVG of bars. A loss is drawn as large as a win of the same factor."""

from __future__ import annotations

import math
from html import escape
from typing import Any

_TITLES = {
    ("device", "torch-compile"): "On the GPU, against torch.compile in fp16",
    ("device", "tensorrt-default"): "On the GPU, against TensorRT's default fp16 engine",
    ("host", "polygraphy"): "From NumPy, against Polygraphy",
    ("concurrent", "unbatched"): "32 threads with a Batcher, against none",
    ("mixed", "buckets"): "Mixed lengths by default, against Buckets",
}
_WIDTH, _LINE, _EVEN, _DOUBLING = 760, 22, 380, 130  # in pixels; `_EVEN` is where a ratio of 1 lies
_WIN, _LOSS = "#2a7f62", "#c0492f"


def _text(x: float, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 15}"{style}>{escape(text)}</text>'


def _bar(y: int, row: dict[str, Any]) -> list[str]:
    length, colour = _DOUBLING * math.log2(row["ratio"]), _WIN if row["ratio"] >= 1 else _LOSS
    label = f"{row['engine']}, batch {row['batch']}, {row['backend']}"
    return [
        _text(28, y, label),
        f'<rect x="{_EVEN + min(length, 0):.0f}" y="{y + 3}" width="{abs(length):.0f}" height="16" fill="{colour}"/>',
        f'<path d="M{_EVEN} {y}v{_LINE}" stroke="#555"/>',
        _text(_EVEN + max(length, 0) + 6, y, f"{row['ratio']:.2f}"),
    ]


def render(results: dict[str, Any]) -> str:
    marks, y = [_text(14, 8, f"The peer's time over ours, on an {results['gpu']}. Above 1 we are faster.")], 8 + _LINE
    for pair, title in _TITLES.items():
        if rows := [row for row in results["ratios"] if (row["measure"], row["peer"]) == pair]:
            marks.append(_text(14, y + 8, title, ' font-weight="bold"'))
            y += 8 + _LINE
            for row in rows:
                marks += _bar(y, row)
                y += _LINE
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 12}" font-family="sans-serif"'
    return "\n".join([f'{head} font-size="13">', '<rect width="100%" height="100%" fill="#fff"/>', *marks, "</svg>\n"])
