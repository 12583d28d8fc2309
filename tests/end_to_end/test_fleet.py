"""`trt-pipeline fleet`, on real Ray clusters on loopback."""

import io
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest
from rich.console import Console
from support import GOOD, HAS_GPU, Project, dense, graph, normal, snapshot, stages_run

from pipeline.data.store import Reference
from pipeline.errors import SettingsError
from pipeline.fleet import dispatch, transfer
from pipeline.fleet.progress import ProgressTable
from pipeline.project import params, planner
from pipeline.project.layout import Layout
from pipeline.runtime.manifest import Gpu
from pipeline.workflow import host

os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")  # read as Ray is imported
MODEL = {"framework": "onnx", "source": "models/m.onnx", "data": "models/data.npz"}
# While the file that STALL names is missing, this writes where it runs into it, and hangs.
STALLING = """
import os, time
import numpy as np

def samples():
    if "STALL" in os.environ and not os.path.exists(os.environ["STALL"]):
        with open(os.environ["STALL"] + "~", "w") as file:
            file.write(f"{os.environ.get('NODE')} {os.getpid()} {os.getcwd()}")
        os.rename(file.name, os.environ["STALL"])
        time.sleep(300)
    yield {"x": np.arange(32, dtype="float32").reshape(4, 8) / 32}
"""
UNLISTED = """
import os
import numpy as np

def d():
    name = "scale" + ".txt"
    yield {"x": np.full((4, 8), float(open(name).read()) if os.path.exists(name) else 1, "float32")}
"""


PROBING = """
import glob, os
from pathlib import Path
import numpy as np

def feed(value):
    yield {"x": np.full((4, 8), value, "float32")}

def counted():
    return feed(len(os.listdir("classes")))

def outside():
    return feed(Path("../outside/w.npy").exists())

def globbed():
    return feed(len(glob.glob(str(Path(__file__).parents[2] / "outside/*.npy"))))

def harmless():
    import importlib.metadata
    list(importlib.metadata.distributions())
    return feed(os.path.exists("nowhere.npy") + len(os.listdir("few")))
"""


@contextmanager
def cluster(**nodes):
    """Start a head that runs nothing, and a node for each name, with its own options and environment."""
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 100 << 20, "num_gpus": 0}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    ray = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, "_system_config": quick, **small})
    try:
        ray.named = {}
        for name, options in nodes.items():
            with pytest.MonkeyPatch.context() as patch:
                for variable, value in {"NODE": name, **options.pop("env", {})}.items():
                    patch.setenv(variable, str(value))
                ray.named[name] = ray.add_node(**{"num_cpus": 1, **small, "num_gpus": int(HAS_GPU), **options})
        assert ray.address.startswith("127.0.0.1:")
        yield ray
    finally:
        ray.shutdown()


def configure(project, engines, models=None, **top):
    project.write("models/m.onnx", dense())
    project.write("models/data.npz", {"x": normal(4, 8)})
    project.write("models/stalling.py", STALLING)
    project.configure(models={"m": MODEL, **(models or {})}, engines=engines, **top)
    return project


@contextmanager
def stalled(project, marker, *arguments, **environment):
    """Start a fleet, and yield it once a job hangs."""
    log = project.root.with_name("log")
    with log.open("w") as file:
        command = [sys.executable, "-m", "pipeline", "fleet", *arguments]
        process = subprocess.Popen(
            command,
            cwd=project.root,
            stdout=file,
            stderr=file,
            env=os.environ | environment,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
        )
    try:
        while not marker.exists():
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield process, log
    finally:
        process.kill()


def statuses(project):
    return {name: entry["status"] for name, entry in project.metrics["engines"].items()}


def untimed(project):
    found = {file.relative_to(project.root): digest for file, digest in snapshot(project).items()}
    return {k: v for k, v in found.items() if not HAS_GPU or {"precision", "engines", "stages"} & set(k.parts)}


@pytest.mark.engine_or_graph
def test_a_cluster_survives_a_lost_node_refuses_a_stranger_and_gives_the_bytes_of_dvc(project, tmp_path):
    settings = {"a": {"model": "m"}, "b": {"model": "m", "build": {"optimization_level": 1}}}
    model = {"m": {**MODEL, "data": "models/stalling.py:samples"}}
    configure(project, settings, model).with_dvc()
    record = tmp_path / "other/onnxruntime-0.1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: onnxruntime\nVersion: 0.1\n")
    (record / "RECORD").write_text("onnxruntime/__init__.py,,\n")
    stall = {"STALL": (marker := tmp_path / "marker")}
    path = os.pathsep.join(filter(None, [str(record.parent), os.getenv("PYTHONPATH")]))  # Ray itself may be on it
    nodes = {"one": {"env": stall}, "two": {"env": stall}, "odd": {"env": {"PYTHONPATH": path}}}
    with cluster(**nodes) as ray, stalled(project, marker, "--address", ray.address) as (process, log):
        name, pid, folder = marker.read_text().split()
        assert not folder.startswith(str(project.root))
        ray.remove_node(ray.named[name], allow_graceful=False)
        if psutil.pid_exists(int(pid)):
            os.kill(int(pid), signal.SIGKILL)
        assert process.wait() == 0, log.read_text()
    assert "is refused: its toolchain differs: onnxruntime is 0.1 there" in log.read_text()
    assert statuses(project) == {"a": GOOD, "b": GOOD}
    assert stages_run(project.repro()) == {"plan"}
    serial = configure(Project(tmp_path / "serial"), settings, model).with_dvc()
    serial.update("package")
    assert untimed(project) == untimed(serial)


@pytest.mark.slow
def test_it_gives_what_dvc_repro_gives_with_training_before_it_and_one_conversion_for_twins(tmp_path):
    logs, projects = [], [Project(tmp_path / name / "deploy") for name in ("fleet", "serial")]
    for project, command in zip(projects, ("pipeline fleet", "dvc repro"), strict=True):
        outer = Project(project.root.parent)
        outer.git("init", "--quiet")
        outer.dvc("init", "--quiet")
        outer.write("dvc.yaml", "stages:\n  train: {cmd: cp seed.onnx m.onnx, deps: [seed.onnx], outs: [m.onnx]}\n")
        outer.write("seed.onnx", dense())
        half = {"model": "m", "precision": "fp16"}
        engines = {"a": half, "b": {**half, "build": {"optimization_level": 1}}}
        configure(project, engines, {"m": {**MODEL, "source": "../m.onnx"}}).with_dvc()
        project.write("dvc.yaml", (project.root / "dvc.yaml").read_text().replace("[models]", "[models, ../m.onnx]"))
        logs.append(project.repro() if command == "dvc repro" else project.command("fleet", "--jobs", "2"))
    assert logs[0].count("nodes in fp16") == 1 and "copied from" in logs[0]
    assert untimed(projects[0]) == untimed(projects[1])
    assert "Everything is current" in projects[0].command("status")
    assert ": ran." not in projects[0].command("fleet")
    (projects[0].engine_folder("a") / "model.engine").unlink()
    again = projects[0].command("fleet")
    assert "build@a: restored." in again and ": ran." not in again


@pytest.mark.slow
@pytest.mark.engine_or_graph
def test_a_failing_engine_and_a_missing_target_stop_nothing_else(project):
    project.write("models/det.onnx", graph("(float[batch, 2, 2] x) => (float[batch] y) { y = Det(x) }"))
    engines = {"good": {"model": "m"}, "bad": {"model": "det"}, "far": {"model": "m", "target": "l4"}}
    det = {"det": {"framework": "onnx", "source": "models/det.onnx"}, "unlisted": {**MODEL, "data": "models/d.py:d"}}
    project.write("models/d.py", UNLISTED)
    project.write("scale.txt", "2")
    engines["unlisted"] = {"model": "unlisted"}
    configure(project, engines, det, targets={"l4": {"gpu": "NVIDIA L4", "accelerator": "L4"}}).with_dvc()
    with cluster(plain={"num_cpus": 2}, mislabelled={"resources": {"accelerator_type:L4": 1}}) as ray:
        log = project.command("fleet", "--address", ray.address, "--wait", "2", ok=False)
    assert "is refused for the target l4: it has" in log
    assert "No worker offers the target l4 (NVIDIA L4, accelerator_type:L4), so these are skipped: far." in log
    assert "Traceback" not in log
    assert statuses(project) == {"good": GOOD, "bad": "failed", "far": "skipped", "unlisted": GOOD}
    assert "Det node" in project.metrics["engines"]["bad"]["reason"]
    assert '<table class="stack" id="targets">' in (project.root / "reports/index.html").read_text()
    assert stages_run(project.repro("benchmark@good", "benchmark@far")) == {"plan"}
    assert "do not pass" in project.stage("gate", "--planned", ok=False)


@pytest.mark.slow
@pytest.mark.engine_or_graph
def test_a_worker_is_sent_what_the_code_turns_out_to_read(tmp_path):
    project = Project(tmp_path / "project")
    project.write("models/p.py", PROBING)
    for path in (*(f"classes/{n}" for n in range(101)), "few/one", "../outside/w.npy"):
        project.write(path, "")
    models = {name: {**MODEL, "data": f"models/p.py:{name}"} for name in ("counted", "outside", "globbed", "harmless")}
    models["listed"] = {**models["counted"], "deps": ["classes"]}
    configure(project, {name: {"model": name} for name in models}, models).with_dvc()
    with cluster(plain={"num_cpus": 2}) as ray:
        project.command("fleet", "--address", ray.address)
    assert statuses(project) == dict.fromkeys(models, GOOD)
    first = {name: next(Reference(project.root / "artifacts/reference" / name).batches()) for name in models}
    seen = {name: batch.inputs["x"].max() for name, batch in first.items()}
    assert seen == {"counted": 101, "listed": 101, "outside": 1, "globbed": 1, "harmless": 1}
    assert stages_run(project.repro()) <= {"plan", "report", "gate", "package"}


@pytest.mark.slow
@pytest.mark.engine_or_graph
def test_settings_that_an_earlier_stage_changes_are_the_ones_built(project):
    configure(project, {"late": {"model": "m"}})
    project.write("late.yaml", project.params.read_text())
    configure(project, {"early": {"model": "m"}}).with_dvc()
    stage = "stages:\n  tune: {cmd: cp late.yaml params.yaml && touch models/done, outs: [models/done]}\n"
    project.write("dvc.yaml", (project.root / "dvc.yaml").read_text().replace("stages:\n", stage, 1))
    project.command("fleet", "--jobs", "2")
    assert statuses(project) == {"late": GOOD}


def test_settings_that_dvc_does_not_read_are_refused(project):
    configure(project, {"e": {"model": "m"}}).with_dvc()
    project.write("other.yaml", project.params.read_text())
    assert "reads params.yaml and not other.yaml" in project.command("fleet", "--params", "other.yaml", ok=False)
    assert not (project.root / "stages").exists()


@pytest.mark.slow
def test_its_own_ray_listens_on_loopback_and_ctrl_c_keeps_the_finished_work(project, tmp_path):
    slow = {"slow": {**MODEL, "data": "models/stalling.py:samples"}}
    configure(project, {"a": {"model": "m"}, "b": {"model": "slow"}}, slow).with_dvc()
    with stalled(project, marker := tmp_path / "marker", "--jobs", "2", STALL=str(marker)) as (process, log):
        while "validate@a: ran" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        sockets = [s for s in psutil.net_connections() if s.status == "LISTEN" and s.pid in {p.pid for p in family}]
        assert sockets and {s.laddr.ip.removeprefix("::ffff:") for s in sockets} <= {"127.0.0.1", "::1"}
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130, log.read_text()
    assert not [p for p in psutil.wait_procs(family, timeout=30)[1] if p.status() != psutil.STATUS_ZOMBIE]
    reran = stages_run(project.repro())
    assert "build@b" in reran and not {"save@m", "build@a", "validate@a"} & reran


def planned_for_two_gpus(project, **own):
    half = {"model": "m", "precision": "fp16"}
    engines = {"a": {**half, "target": "l4"}, "b": {**half, "target": "a10", **own}}
    configure(project, engines, targets={"l4": {"gpu": "L4"}, "a10": {"gpu": "A10"}})
    here = host.describe(Layout(project.root).memo)
    gpus = {"l4": Gpu("L4", "8.9"), "a10": Gpu("A10", "8.6")}
    return planner.make(params.load(project.params), workers={k: replace(here, gpu=v) for k, v in gpus.items()})


def test_each_target_is_planned_for_its_worker_and_only_timing_has_a_whole_gpu(project):
    plan = planned_for_two_gpus(project, build={"tune": True})
    assert [plan["validate", name].gpu.name for name in "ab"] == ["L4", "A10"]
    whole = {job for job, key in plan.items() if dispatch.gpu_share(key) == 1}
    assert whole == {("benchmark", "a"), ("benchmark", "b"), ("build", "b"), ("validate", "b")}  # it may build again
    assert not dispatch.gpu_share(plan["export", "m"])


@pytest.mark.parametrize(
    ("own", "equal"),
    [
        ({"build": {"tf32": False}}, True),
        ({"precision": "bf16"}, False),
        ({"dims": {"batch": 2}}, False),
        ({"validate": {"max_error": 0.001}}, False),
        ({"repair": "engine"}, False),
    ],
)
def test_a_conversion_is_shared_only_where_it_would_come_out_the_same(project, own, equal):
    plan = planned_for_two_gpus(project, **own)
    assert (dispatch.likeness(plan, ("precision", "a")) == dispatch.likeness(plan, ("precision", "b"))) == equal
    assert dispatch.likeness(plan, ("build", "a")) != dispatch.likeness(plan, ("build", "b"))


def test_a_terminal_shows_the_matrix_as_it_fills(project):
    plan, console = planned_for_two_gpus(project), Console(file=io.StringIO(), force_terminal=True, no_color=True)
    board = ProgressTable(plan, Layout(project.root), console)
    with board.shown():
        board.started(plan["build", "a"])
        board.failed(plan["build", "b"], "no")
    shown = console.file.getvalue()
    assert all(text in shown for text in ("l4", "a10", "m fp16", "a: build…", "failed", "0 of 14 jobs"))


def test_an_absolute_path_is_refused_for_a_cluster(project):
    configure(project, {"e": {"model": "m"}}, {"m": {**MODEL, "data": str(project.root / "models/data.npz")}})
    with pytest.raises(SettingsError, match=r"params\.yaml:2: .* workers share no disk"):
        transfer.refuse_absolute_paths(params.load(project.params))
