"""`infer` with a task: stream any number of samples to their answers, in a file or on the screen."""

from __future__ import annotations

import itertools
import json
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pipeline import tasks
from pipeline.cli import samples
from pipeline.console import say, warn
from pipeline.data import folders, texts
from pipeline.errors import PipelineError, SettingsError
from pipeline.files import replacing_file, visible_files
from pipeline.runtime.manifest import Manifest

SUFFIXES = (".jsonl", ".npy")


def run(path: Path, manifest: Manifest, options: Namespace, permissions: dict[str, Any]) -> None:
    output, is_numbers = options.output, manifest.task.get("name") in ("embedding", "reranking")
    if options.draw or (output and output.suffix != ".jsonl" and not is_numbers):
        raise SettingsError("This engine's answers go into a .jsonl file. Name one as --output, and remove --draw.")
    samples.refuse_changes(options)
    for folder in filter(Path.is_dir, options.input):
        kind, taken = folders.by_kind(files := visible_files(folder)) or ("", [])
        if (
            kind == "text"
            and output
            and output.suffix == ".jsonl"
            and output.resolve().is_relative_to(folder.resolve())
        ):
            raise SettingsError(f"--output is inside {folder}, whose texts are the input. Name a file outside it.")
        if taken and (left := sorted(set(files) - set(taken) - {output})):
            warn(f"{len(left)} files in {folder} are left out, such as {left[0].name}.")
    given, listed = itertools.tee(samples.texts_or_files(options, manifest))
    with tasks.load(path, options.device, **permissions) as task:
        answers = task.map(given, max_new_tokens=options.maxNewTokens, language=options.language)
        if not output:
            written = list(answers)
            say(json.dumps({"engine": str(path), "texts": written}, indent=2) if options.json else "\n".join(written))
            return
        count = _save(zip(answers, listed, strict=True), output)
    if output.suffix == ".npy" and (blank := sum(map(texts.blank_lines, filter(Path.is_file, options.input)))):
        warn(f"{blank:,} blank lines of the input have no row in {output}. A .jsonl file names each row's sample.")
    result = {"engine": str(path), "answers": count, "saved": str(output)}
    say(json.dumps(result, indent=2) if options.json else f"Wrote {count:,} answers to {output}.")


def _save(answers: Iterator[tuple[Any, Any]], output: Path) -> int:
    """After a bad sample, `output` stays as it was, and the answers so far go beside it."""
    fault, count = None, 0

    def until_a_fault() -> Iterator[tuple[Any, Any]]:
        nonlocal fault, count
        try:
            for pair in answers:
                count += 1
                yield pair
        except PipelineError as error:
            if not count:
                raise
            fault = error

    partial = output.with_name(f"{output.stem}.partial{output.suffix}")
    with replacing_file(output) as draft:
        with draft.open("wb") as file:
            (_write_lines if output.suffix == ".jsonl" else _write_array)(until_a_fault(), file)
        if fault:
            draft.replace(partial)
            raise PipelineError(f"{fault}\nThe {count:,} answers before it are in {partial}.")
    return count


def _write_lines(answers: Iterable[tuple[Any, Any]], file: BinaryIO) -> None:
    for answer, sample in answers:
        answer = answer.tolist() if isinstance(answer, np.ndarray) else answer
        line = json.dumps({"sample": sample, "answer": answer}, ensure_ascii=False, default=str)
        file.write(f"{line}\n".encode(errors="backslashreplace"))


def _write_array(answers: Iterable[tuple[Any, Any]], file: BinaryIO) -> None:
    """NumPy pads a header so that the number of rows can grow in place."""
    header: dict[str, Any] = {"descr": "<f4", "fortran_order": False, "shape": (0,)}
    for count, (answer, _) in enumerate(answers, 1):
        header["shape"] = count, *np.shape(answer)
        if count == 1:
            np.lib.format.write_array_header_1_0(file, header)
        file.write(np.asarray(answer, "<f4").tobytes())
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header)
