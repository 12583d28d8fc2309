"""`build:` options and plugins, on the real builder."""

import pytest

from pipeline.building import options, timing_cache
from pipeline.config.build import Build
from pipeline.errors import PipelineError
from pipeline.files import read_checked
from pipeline.runtime import trt


def configured(**stated):
    backend = trt.load("rtx")
    return backend.api, options.configure(backend, backend.create_builder(), Build(**stated))


def test_options_reach_the_builder_zero_too():
    api, config = configured(
        optimization_level=0, aux_streams=0, workspace="2MiB", tf32=False, architectures=[8.6, 120]
    )
    assert (config.builder_optimization_level, config.max_aux_streams) == (0, 0)
    assert config.get_memory_pool_limit(api.MemoryPoolType.WORKSPACE) == 2 << 20
    assert not config.get_flag(api.BuilderFlag.TF32)
    assert [config.get_compute_capability(index).name for index in range(2)] == ["SM86", "SM120"]


@pytest.mark.parametrize(
    ("stated", "flags"),
    [
        ({}, set()),
        ({"sparsity": True, "version_compatible": True}, {"SPARSE_WEIGHTS", "VERSION_COMPATIBLE"}),
        ({"strip_weights": True}, {"STRIP_PLAN", "REFIT_IDENTICAL"}),
        ({"strip_weights": True, "refit": True}, {"STRIP_PLAN", "REFIT"}),
        ({"weight_streaming": True}, {"WEIGHT_STREAMING"}),
    ],
)
def test_switches_set_their_flags_and_no_others(stated, flags):
    api, config = configured(**stated)
    assert config.flags == sum(1 << int(getattr(api.BuilderFlag, name)) for name in {"TF32", *flags})


def test_a_dla_core_that_is_not_there_is_named():
    with pytest.raises(PipelineError, match="finds 0 DLA cores"):
        configured(dla={"core": 1})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_timing_cache_is_kept_by_variant_and_a_damaged_one_replaced(tmp_path, monkeypatch):
    """RTX has the calls of TensorRT's timing cache, though it stores no timings in it."""
    monkeypatch.setenv("TRT_PIPELINE_CACHE", str(tmp_path))
    for variant in (None, "ampere_plus", None):
        for file in tmp_path.glob("timings/*.bin") if variant is None else ():
            file.write_bytes(b"damaged")
        with timing_cache.kept(trt.load("rtx"), configured()[1], variant):
            pass
    assert sorted(bool(read_checked(file)) for file in tmp_path.glob("timings/*.bin")) == [False, True]
