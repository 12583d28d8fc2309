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
_NAMES = [  # of a pair's first text, of any text, of a pair's second, and of that if there is no other
    re.compile(names, re.IGNORECASE)
    for names in (
        r"query|question|premise|anchor|prompt|(text|sentence|question)_?[1a]",
        r"text|sentence|content",
        r"passage|document|doc|context|hypothesis|positive|text_pair|(text|sentence|question)_?[2b]",
        r"answer",
    )
]
_NOT_TEXT = re.compile(r"(\w*_)?(ids?|labels?|url|split|lang)", re.IGNORECASE)
_NO_LABEL = re.compile(r"id|labels?|sentiment", re.IGNORECASE)  # so these can only name a column
_WORD = re.compile(r"[\w.:-]{0,40}", re.ASCII)
_NUMBER = re.compile(r"\s*([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)?\s*", re.IGNORECASE)  # or nothing
_ROWS_LOOKED_AT, _TITLE_ROWS = 100, 8
_NAME_THEM = "Name the columns `text`, or `query` and `passage`, or remove the others."


def read(files: Sequence[Path], as_pairs: bool = False) -> Iterator[Text]:
    """Yield a sample for each line or row that is not blank. With `as_pairs`, each must be a pair."""
    for file in files:
        number = 0
        for number, sample in _numbered(file, as_pairs):
            if as_pairs and isinstance(sample, str):
                advice = "Give a query and a passage, as two columns or with a tab between them."
                raise PipelineError(f"{file}:{number} holds one text, and the task takes pairs. {advice}")
            yield sample
        if not number and len(files) == 1:
            raise PipelineError(f"{file} has no text. Write one sample on each line.")


def write(samples: Iterable[Text], file: Path) -> None:
    """Write a .jsonl file."""
    file.write_text("".join(f"{json.dumps(sample)}\n" for sample in samples), encoding="utf-8")


def blank_lines(file: Path) -> int:
    return sum(not line.strip() for line in _lines(file)) if file.suffix.lower() in (".txt", ".tsv", ".jsonl") else 0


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
        return _of_json(file, as_pairs)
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
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    rows = csv.reader(_lines(file), strict=True, skipinitialspace=True)
    try:
        yield from ((rows.line_num, row) for row in rows)
    except csv.Error as error:
        raise PipelineError(f"{file}:{rows.line_num} is not CSV ({error}). Correct it, or use .jsonl.") from None


def _columns(top: list[str], others: list[list[str]], as_pairs: bool) -> tuple[list[int], bool]:
    """Return the places of the texts, and whether the first row is a header.

    Without a header that names them, the texts are the columns that hold more than numbers, ids and labels.
    """
    if named := _named(top):
        return named, True
    below = [row for row in others if len(row) == len(top)] or [top]

    def holds(kind: re.Pattern[str], column: int) -> bool:
        return all(kind.fullmatch(row[column]) for row in below)

    columns = [n for n in range(len(top)) if not holds(_NUMBER, n)]
    if len(long := [n for n in columns if not holds(_WORD, n)]) > as_pairs:
        columns = long
    if as_pairs and len(columns) < 2:  # a text may be a number too
        columns = [n for n, cell in enumerate(top) if n in columns or not _NUMBER.fullmatch(cell)]
    rest = [n for n in range(len(top)) if n not in columns]

    def is_a_label(column: int) -> bool:
        recurs = any(row[column] == top[column] for row in below if row is not top)
        return bool(top[column]) and (recurs or bool(_NUMBER.fullmatch(top[column])))

    if any(map(is_a_label, rest)) and not all(map(_NUMBER.fullmatch, top)):  # pandas may number the columns
        return columns, False
    if any(_NO_LABEL.fullmatch(top[n]) for n in rest):
        return columns, True
    names_numbers = any(holds(_NUMBER, n) and not _NUMBER.fullmatch(top[n]) for n in rest)
    names_texts = len(below) > 1 and not any(_WORD.fullmatch(row[n]) for row in below for n in columns)
    return columns, all(map(_WORD.fullmatch, top)) and (names_numbers or names_texts)


def _of_table(file: Path, rows: Iterable[tuple[int, list[str]]], as_pairs: bool) -> Iterator[tuple[int, Text]]:
    rows = ((number, [cell.strip() for cell in row]) for number, row in rows if "".join(row).strip())
    if not (first := list(itertools.islice(rows, _ROWS_LOOKED_AT))):
        return
    top = first[0][1]
    if len(top) == 1 and len(names := re.split("[;,\t]", top[0])) > 1 and len(_named(names)) > 1:
        raise PipelineError(f"{file} has {top[0][len(names[0])]!r} between its columns. Use commas, or tabs in a .tsv.")
    for number, row in first[1:_TITLE_ROWS]:
        if not _named(top) and _named(row) and all(map(_WORD.fullmatch, row)) and len(row) > 1:
            raise PipelineError(f"{file}:{number} looks like its header. Remove the rows above it.")
    columns, has_header = _columns(top, [row for _, row in first[1:]], as_pairs)
    if len(columns) not in (1, 2):
        raise PipelineError(f"{file} has {len(columns)} columns of text, and a sample has one or two. {_NAME_THEM}")
    for number, row in itertools.chain(first[has_header:], rows):
        if len(row) != len(top):
            advice = "Quote each text that has a comma." if file.suffix.lower() == ".csv" else "Check its tabs."
            raise PipelineError(f"{file}:{number} has {len(row)} columns, and the first row {len(top)}. {advice}")
        if not any(row[n] for n in columns):
            raise PipelineError(f"{file}:{number} has no text. Remove that row.")
        yield number, _sample([row[n] for n in columns])


def _of_json(file: Path, as_pairs: bool) -> Iterator[tuple[int, Text]]:
    for number, line in _of_lines(file):
        try:
            found = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise PipelineError(f"{file}:{number} is not JSON ({error}). Write one value on each line.") from None
        if isinstance(found, dict):
            values = list(found.values())
            others = [own for key, own in found.items() if isinstance(own, str) and not _NOT_TEXT.fullmatch(key)]
            found = [values[n] for n in _named(list(found))] or (others if len(others) == 1 + as_pairs else None)
        found = found[0] if isinstance(found, list) and len(found) == 1 else found
        if not is_text(found):
            advice = 'Write a string, a list of two, or an object with "text", or with "query" and "passage".'
            raise PipelineError(f"{file}:{number} holds neither a text nor a pair of them. {advice}")
        yield number, found if isinstance(found, str) else _sample(found)


def _named(names: Sequence[str]) -> list[int]:
    """Return the places of the texts among some column names, with a query before its passage."""
    found = [[n for n, name in enumerate(names) if kind.fullmatch(name)][:1] for kind in _NAMES]
    return list(itertools.chain(*found))[:2] if found[0] or found[1] else []


def _sample(texts: Sequence[str]) -> Text:
    return texts[0] if len(texts) == 1 else (texts[0], texts[1])
