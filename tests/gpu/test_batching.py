"""What the runtime does with validation's findings: padding, batches in parts, and dynamic batching."""

import asyncio
import gc
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
from integration.test_padding import feed, pooling
from support import assert_close, dense, graph, normal

import pipeline
from pipeline.runtime import Batcher, Engine, EngineError, InputError, Manifest, context_pool, cuda, executor
from pipeline.runtime.manifest import Shortcuts
from pipeline.speed import timing

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Whether a shortcut is faster is for benchmarks, so here each is switched on."""
    made = pooling(tmp_path_factory.mktemp("engine") / "e", "masked sum").folder
    replace(Manifest.load(made), findings=Shortcuts("batch", ("n",), ((4, 1),))).save(made)
    return made


@pytest.fixture
def shapes(monkeypatch):
    """The batch size and length of each run of an engine."""
    seen, prepare = [], executor.Executor.prepare
    monkeypatch.setattr(executor.Executor, "prepare", lambda s, f: seen.append(f["x"].shape[:2]) or prepare(s, f))
    return seen


@pytest.fixture
def unsplit(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "unsplit")
    replace(Manifest.load(copy), findings=Shortcuts("batch", ("n",))).save(copy)
    with Engine.load(copy) as engine:
        yield engine


def assert_right(outputs, given):
    assert_close(outputs["y"], np.tanh(given["x"]))
    assert_close(outputs["pooled"], np.tanh(given["x"]).sum(1))
    assert all(array.flags.c_contiguous for array in outputs.values())


def test_mixed_lengths_are_padded_unless_that_is_turned_off_or_one_length_repeats(folder, shapes):
    feeds = [feed(1, 3), feed(2, 9), feed(1, 8)]
    with Engine.load(folder) as engine:
        for given, outputs in zip(feeds * 2, [*map(engine, feeds), *engine.map(feeds)], strict=True):
            assert_right(outputs, given)
        assert shapes == [(1, 8), (2, 16), (1, 8)] * 2
        with pytest.raises(InputError, match=r"shape \[1, 1, 8\]"):
            engine(feed(1, 1))
        for _ in range(context_pool.PROMOTE_AFTER + 1):
            assert_right(engine(feeds[0]), feeds[0])
        assert shapes[-2:] == [(1, 8), (1, 3)]
    with Engine.load(folder, pad=False) as engine:
        assert_right(engine(feeds[1]), feeds[1])
        assert shapes[-1] == (2, 9)


def test_a_batch_runs_in_parts(folder, shapes):
    with Engine.load(folder) as engine:
        assert_right(engine(feed(4, 5)), feed(4, 5))
    assert shapes == [(1, 8)] * 4


def test_validation_times_a_large_batch_in_parts(tmp_path, monkeypatch):
    real = timing.speedup
    monkeypatch.setattr(timing, "speedup", lambda *ways: real(*ways) + 2)
    model = graph("(float[batch, 600, 512] x) => (float[batch, 600] y) { y = ReduceMax<axes=[2], keepdims=0>(x) }")
    x = normal(4, 600, 512)
    result = pipeline.optimize(model, [{"x": x}], output_dir=tmp_path / "e", dims={"batch": {"opt": [2, 4]}})
    with result.load() as engine:
        assert engine.manifest.findings.split_batches == ((4, 2),)
        assert np.array_equal(engine({"x": x})["y"], x.max(2))


def test_threads_share_batches_and_a_bad_input_fails_alone(unsplit, shapes):
    def call(seed):
        if seed % 10 == 9:
            with pytest.raises(InputError, match="has shape"):
                batcher(feed(1, 17))
        elif seed % 10 == 8:
            batcher({**feed(1, 5), "x": np.full((1, 5, 8), np.nan, np.float32)})
        else:
            assert_right(outputs := batcher(given := feed(1 + seed % 2, 3 + seed % 11, seed)), given)
            assert all(array.base is None or len(array.base) == len(array) for array in outputs.values())

    with Batcher(unsplit, max_delay_ms=20) as batcher, ThreadPoolExecutor(16) as pool:
        list(pool.map(call, range(400)))
    assert len(shapes) < 300 and {length for _, length in shapes} == {8, 16}
    with pytest.raises(EngineError, match="closed"):
        batcher(feed(1, 8))


def test_coroutines_share_batches_and_a_closed_engine_fails_their_calls(unsplit, shapes):
    feeds = [feed(1, 8, seed) for seed in range(64)]

    async def call_all():
        return await asyncio.gather(*map(batcher.call_async, feeds), return_exceptions=True)

    with Batcher(unsplit, max_delay_ms=20) as batcher:
        for given, outputs in zip(feeds, asyncio.run(call_all()), strict=True):
            assert_right(outputs, given)
        assert len(shapes) < 32
        unsplit.close()
        assert all(isinstance(outcome, EngineError) for outcome in asyncio.run(call_all()))


def test_an_engine_that_validation_has_not_cleared_is_not_batched(project):
    project.single("onnx", dense())
    project.update("build")
    with Engine.load(project.engine_folder()) as engine, pytest.raises(EngineError, match="has not shown"):
        Batcher(engine)


def test_memory_stays_flat_over_batched_calls(unsplit):
    if "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself")
    feeds = [feed(1, n) for n in (3, 8, 11, 16)] * 4

    def used_after(calls):
        list(pool.map(lambda given: all(batcher(given) for _ in range(calls // len(feeds))), feeds))
        gc.collect()
        with cuda.Device(0):
            return np.array([psutil.Process().memory_info().rss, -cuda.free_memory()]) / 2**20

    with Batcher(unsplit) as batcher, ThreadPoolExecutor(len(feeds)) as pool:
        before = used_after(5000)
        host, device = used_after(100_000) - before
    print(f"100,000 batched calls: {host:.1f} MiB on the host, {device:.1f} MiB on the GPU")
    assert host < 8 and device <= 0


@pytest.mark.parametrize("with_torch", [False, True])
def test_floats_are_narrowed_as_they_are_copied(tmp_path, monkeypatch, with_torch):
    model, x = graph("(float[batch, 1024, 512] x) => (float[batch, 1024, 512] y) { y = Neg(x) }"), normal(4, 1024, 512)
    result = pipeline.optimize(model, [{"x": x}], output_dir=tmp_path / "e", precision="fp16", io="fp16")
    pytest.importorskip("torch") if with_torch else monkeypatch.setitem(sys.modules, "torch", None)
    with result.load() as engine:
        for given in (x, x[:1], x[::-1], x.astype(np.float16)):
            assert np.array_equal(engine({"x": given})["y"], -given.astype(np.float16))


def test_device_arrays_chain_engines_without_a_wait(folder):
    given = feed(4, 16)
    with Engine.load(folder) as first, Engine.load(folder) as second:
        on_gpu, want = first.to_device(given), given["x"]
        for engine in (first, second) * 10:
            on_gpu["x"], want = engine(on_gpu)["y"], np.tanh(want)
        assert on_gpu["x"].last_use is not None
        assert_close(on_gpu["x"].numpy(), want)
