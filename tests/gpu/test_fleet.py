"""`trt-pipeline fleet`, on real Ray clusters on loopback."""

import os

import pytest
from end_to_end.test_fleet import cluster, configure, statuses
from support import stages_run

from pipeline.runtime import cuda

os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")  # read as Ray is imported


@pytest.mark.gpu
def test_a_machine_with_no_gpu_has_two_targets_made_on_their_workers(project):
    gpu, half = cuda.find_gpu().name, {"model": "m", "precision": "fp16"}
    targets = {name: {"gpu": gpu, "resource": name} for name in ("east", "west")}
    engines = {name: {**half, "target": name} for name in targets}
    configure(project, engines, targets=targets, gate={"require_gpu": True}).with_dvc()
    nodes = {name: {"resources": {name: 1}} for name in targets}
    with cluster(plain={"num_gpus": 0}, **nodes) as ray:
        log = project.command("fleet", "--address", ray.address, CUDA_VISIBLE_DEVICES="")
    assert statuses(project) == {"east": "passed", "west": "passed"}
    assert log.count("save@m: ran") == log.count("nodes in fp16") == 1
    assert all(entry["timings"] for entry in project.metrics["engines"].values())
    assert stages_run(project.repro(CUDA_VISIBLE_DEVICES="")) == {"plan"}
