"""Read texts, and pairs of texts, from the files that users keep them in."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pipeline.errors import PipelineError

Text = str | tuple[str, str]
_FIRST = re.compile(r"(query|question|premise|anchor|prompt)|(text|sentence|question)_?[1a]", re.IGNORECASE)
_SECOND = re.compile(
    r"(passage|document|doc|context|answer|hypothesis|positive|text_pair)|(text|sentence|question)_?[2b]", re.IGNORECASE
)
_EITHER = re.compile(r"text|sentence|content", re.IGNORECASE)
_NUMBER = re.compile(r"\s*([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)?\s*", re.IGNORECASE)  # or nothing
_ROWS_LOOKED_AT = 100
_NAME_THEM = "Name the columns `text`, or `query` and `passage`, or remove the others."


def read(files: Sequence[Path], as_pairs: bool = False) -> Iterator[Text]:
    """Yield a sample for each line or row that is not blank. With `as_pairs`, each must be a pair."""
    for file in files:
        number = 0
        for number, sample in _numbered(file, as_pairs):
            if as_pairs and isinstance(sample, str):
                advice = "Give a query and a passage, as two columns or with a tab between them."
                raise PipelineError(f"{file}:{number} holds one text, and the task scores pairs. {advice}")
            yield sample
        if not number and len(files) == 1:
            raise PipelineError(f"{file} has no text. Write one sample on each line.")


def write(samples: Iterable[Text], file: Path) -> None:
    """Write a .jsonl file."""
    file.write_text("".join(f"{json.dumps(sample)}\n" for sample in samples), encoding="utf-8")


def is_text(sample: object) -> bool:
    is_two = isinstance(sample, list | tuple) and len(sample) == 2
    return isinstance(sample, str) or (is_two and all(isinstance(part, str) for part in sample))  # type: ignore[attr-defined]


def singly(samples: Iterable[Text]) -> Iterator[str]:
    """Take pairs apart."""
    for sample in samples:
        yield from [sample] if isinstance(sample, str) else sample


def _numbered(file: Path, as_pairs: bool) -> Iterator[tuple[int, Text]]:
    """Yield each sample with the number of its line."""
    if (suffix := file.suffix.lower()) == ".jsonl":
        return _of_json(file)
    if suffix == ".csv":
        return _of_table(file, _csv_rows(file), as_pairs)
    if suffix == ".tsv" or as_pairs:  # a quote is part of the text here, as it is in public data sets
        return _of_table(file, ((n, line.split("\t")) for n, line in enumerate(_lines(file), 1)), as_pairs)
    return _of_lines(file)


def _lines(file: Path) -> Iterator[str]:
    try:
        with file.open(encoding="utf-8-sig") as lines:
            for line in lines:
                if "\0" in line:
                    raise PipelineError(f"{file} is not UTF-8 text, but likely UTF-16. Save it as UTF-8.")
                yield line
    except UnicodeDecodeError as error:
        raise PipelineError(f"{file} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def _of_lines(file: Path) -> Iterator[tuple[int, str]]:
    return ((number, text) for number, line in enumerate(_lines(file), 1) if (text := line.strip()))


def _csv_rows(file: Path) -> Iterator[tuple[int, list[str]]]:
    rows = csv.reader(_lines(file), strict=True, skipinitialspace=True)
    try:
        yield from ((rows.line_num, row) for row in rows)
    except csv.Error as error:
        raise PipelineError(f"{file}:{rows.line_num} is not CSV ({error}). Correct it, or use .jsonl.") from None


def _of_table(file: Path, rows: Iterable[tuple[int, list[str]]], as_pairs: bool) -> Iterator[tuple[int, Text]]:
    """Without a header that names the texts, they are the columns that hold more than numbers."""
    rows = ((number, [cell.strip() for cell in row]) for number, row in rows if "".join(row).strip())
    if not (first := list(itertools.islice(rows, _ROWS_LOOKED_AT))):
        return
    (_, top), others = first[0], [row for _, row in first[1:]]
    if len(top) == 1 and all(_is_a_name(name) for name in top[0].split(";")[-2:]) and ";" in top[0]:
        raise PipelineError(f"{file} has semicolons between its columns. Save it with commas, or as .tsv.")
    columns = _named(top)
    has_header = bool(columns)
    if not columns:
        below = [row for row in others or [top] if len(row) == len(top)] or [top]
        columns = [n for n in range(len(top)) if not all(_NUMBER.fullmatch(row[n]) for row in below)]
        if as_pairs and len(columns) < 2:  # a text may be a number too
            columns = [n for n, cell in enumerate(top) if n in columns or len(top) == 2 or not _NUMBER.fullmatch(cell)]
        has_header = any(not _NUMBER.fullmatch(cell) for n, cell in enumerate(top) if n not in columns)
    if len(columns) not in (1, 2):
        raise PipelineError(f"{file} has {len(columns)} columns of text, and a sample has one or two. {_NAME_THEM}")
    for number, row in itertools.chain(first[has_header:], rows):
        if len(row) != len(top):
            advice = "Quote each text that has a comma." if file.suffix.lower() == ".csv" else "Check its tabs."
            raise PipelineError(f"{file}:{number} has {len(row)} columns, and the first row {len(top)}. {advice}")
        yield number, _sample([row[n] for n in columns])


def _of_json(file: Path) -> Iterator[tuple[int, Text]]:
    for number, line in _of_lines(file):
        try:
            found = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise PipelineError(f"{file}:{number} is not JSON ({error}). Write one value on each line.") from None
        if isinstance(found, dict):
            values = list(found.values())
            found = [values[n] for n in _named(list(found))] or [value for value in values if isinstance(value, str)]
        found = found[0] if isinstance(found, list) and len(found) == 1 else found
        if not is_text(found):
            advice = 'Write a string, a list of two, or an object with "text", or with "query" and "passage".'
            raise PipelineError(f"{file}:{number} holds neither a text nor a pair of them. {advice}")
        yield number, found if isinstance(found, str) else _sample(found)


def _is_a_name(name: str) -> bool:
    return any(kind.fullmatch(name) for kind in (_FIRST, _EITHER, _SECOND))


def _named(names: Sequence[str]) -> list[int]:
    """Return the places of the texts among some column names, with a query before its passage."""
    return [n for kind in (_FIRST, _EITHER, _SECOND) for n, name in enumerate(names) if kind.fullmatch(name)]


def _sample(texts: Sequence[str]) -> Text:
    return texts[0] if len(texts) == 1 else (texts[0], texts[1])
