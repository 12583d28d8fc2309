"""Run ONNX's own node tests through `pipeline.backend`, on a GPU: python -m benchmarks.conformance

Each test keeps its own tolerance. `--slice 2/4` runs a quarter, and adds it to the file's other results.
`--per-operator 3` takes only so many tests of each operator. Each backend has a file of its own.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import queue
import random
import tempfile
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from benchmarks.operators import EXPANDED, RESULTS, TENSORRT_RESULTS
from pipeline import backend
from pipeline.errors import PipelineError, summary
from pipeline.files import read_json_object, write_bytes
from pipeline.runtime import cuda, trt
from pipeline.workflow import host

_SECONDS = 40
_forking = threading.Lock()  # or one child would inherit, and keep open, the pipe that tells of another's end
Result = tuple[str, str]  # right, refused or wrong; and why


def _array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _outcome(case: Any, options: dict[str, Any]) -> Result:
    for inputs, expected in case.data_sets:
        try:
            outputs = backend.prepare(case.model, tf32=False, **options).run(list(map(_array, inputs)))
        except PipelineError as error:
            return "refused", " ".join(str(error).split())
        except Exception as error:
            return "wrong", f"no clear refusal: {summary(error, 1)}"
        wanted = list(map(_array, expected))
        try:
            Runner.assert_similar_outputs(wanted, outputs, case.rtol, case.atol)
        except AssertionError:
            return "wrong", _difference(wanted, outputs)
    return "right", ""


def _difference(wanted: list[Any], outputs: tuple[Any, ...]) -> str:
    errors = []
    for want, got in zip(map(np.asarray, wanted), outputs, strict=True):
        if (want.shape, want.dtype) != (got.shape, got.dtype):
            return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
        want, got, both = want.astype(float), got.astype(float), np.isfinite(want) & np.isfinite(got)
        if not np.array_equal(want[~both], got[~both], equal_nan=True):
            return "NaN or infinity differs"
        errors.append(np.linalg.norm(got[both] - want[both]) / (np.linalg.norm(want[both]) or 1))
    return f"error {max(errors):.1e}"


def _serve(cases: list[Any], pipe: Connection, cache: str, options: dict[str, Any]) -> None:
    os.environ["TRT_PIPELINE_CACHE"] = str(Path(cache, str(os.getpid())))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    pipe.send([str(cuda.describe()), str(trt.load(host.usable_backend("auto")))])
    while True:
        pipe.send(_outcome(cases[pipe.recv()], options))


def _supervise(cases: list[Any], waiting: queue.SimpleQueue[int | None], cache: str, record: dict[str, Any]) -> None:
    """Feed one process, and replace it when a test ends it or spoils its CUDA context."""
    process = None
    for number in iter(waiting.get, None):
        if process is None:
            with _forking:
                pipe, theirs = multiprocessing.Pipe()
                process = multiprocessing.get_context("fork").Process(
                    target=_serve, args=(cases, theirs, cache, record["options"])
                )
                process.start()
            record["gpu"], record["backend"] = pipe.recv()
        pipe.send(number)
        multiprocessing.connection.wait([pipe, process.sentinel], _SECONDS)
        result = (
            pipe.recv()
            if (answered := pipe.poll())
            else ("wrong", f"TensorRT gives no answer in {_SECONDS} s" if process.is_alive() else "TensorRT crashes")
        )
        record["tests"][cases[number].name] = [_operator(cases[number]), *result]
        print(cases[number].name, *result, flush=True)
        if not answered or "CUDA" in result[1].upper():
            process.kill()
            process = None
    if process:
        process.kill()


def _operator(case: Any) -> str:
    """A test that expands an operator into others belongs to no one of them."""
    nodes = [node.op_type for node in case.model.graph.node if node.op_type != "Constant"] or ["Constant"]
    return EXPANDED if "_expanded" in case.name else nodes[-1]


def _some_of_each(cases: list[Any], count: int) -> list[Any]:
    by_operator: dict[str, list[Any]] = {}
    for case in cases:
        by_operator.setdefault(_operator(case), []).append(case)
    draw = random.Random(0)
    return [case for own in by_operator.values() for case in draw.sample(own, min(count, len(own)))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--slice", default="1/1", metavar="K/N")
    parser.add_argument("--per-operator", type=int, metavar="N")
    parser.add_argument("--optimization-level", type=int, help="0 saves most of full TensorRT's time")
    options = parser.parse_args()
    part, parts = map(int, options.slice.split("/"))
    warnings.simplefilter("ignore")
    cases = sorted(collect_testcases(None), key=lambda case: case.name)
    cases = (_some_of_each(cases, options.per_operator) if options.per_operator else cases)[part - 1 :: parts]
    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    for number in (*range(len(cases)), *[None] * options.jobs):
        waiting.put(number)
    record: dict[str, Any] = {"onnx": onnx.__version__, "gpu": None, "backend": None, "tests": {}}
    record["options"] = {} if (level := options.optimization_level) is None else {"optimization_level": level}
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda _: _supervise(cases, waiting, cache, record), range(options.jobs)))
    print(dict(Counter(result for _, result, _ in record["tests"].values())))
    _save(record, keep=parts > 1)


def _save(record: dict[str, Any], keep: bool) -> None:
    """Write one line for each test. The reasons of refusals are long, and `inspect` gives them again."""
    file = RESULTS if "RTX" in record["backend"] else TENSORRT_RESULTS
    tests, earlier = record.pop("tests"), read_json_object(file)
    if keep and all(earlier.get(key) == value for key, value in record.items()):
        tests = earlier["tests"] | tests
    rows = (
        f"{json.dumps(n)}: {json.dumps([op, r, why * (r == 'wrong')])}" for n, (op, r, why) in sorted(tests.items())
    )
    write_bytes(file, (json.dumps(record)[:-1] + ', "tests": {\n' + ",\n".join(rows) + "\n}}\n").encode())


if __name__ == "__main__":
    main()
