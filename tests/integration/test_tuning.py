"""`build.tune` and the benchmark stage."""

import pytest
from support import HAS_GPU, dense

from pipeline.errors import PipelineError


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_tuning_without_a_gpu_fails_or_is_skipped_if_optional(project):
    project.single("onnx", dense(), engine={"build": {"tune": True}})
    with pytest.raises(PipelineError, match="times candidates on a GPU"):
        project.update()
    project.single("onnx", dense(), engine={"build": {"tune": True}, "optional": True})
    assert project.entry()["status"] == "skipped"
