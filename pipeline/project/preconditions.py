"""Refuse to run a job whose key does not describe this machine and these files.

DVC would otherwise keep the output under that key, and hand it out again later.
"""

from pipeline import paths
from pipeline.errors import PipelineError
from pipeline.project import targets
from pipeline.project.layout import Layout
from pipeline.workflow import revisions, running, stamps
from pipeline.workflow.host import Host
from pipeline.workflow.key import Key

_REPLAN = Layout.replan
_PACKAGES = {
    "modelopt": "nvidia-modelopt",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "PIL": "pillow",
    "cv2": "opencv-python",
    "yaml": "pyyaml",
}


def check(key: Key, layout: Layout) -> None:
    host = Host(layout.memo)
    if (target := key.settings.target) and key.model and not targets.is_here(target, host.gpu):
        raise PipelineError(
            f"its engine was made on {target}, and the output is missing or altered here. Fetch it with "
            "`dvc repro --pull`, or run `dvc repro` on that GPU."
        )
    if key.stage != "validate":  # which builds only to repair
        check_host(key, host)
    _check_libraries(key, host)
    if key.gpu and key.gpu != host.gpu:
        raise PipelineError(f"it was planned for {key.gpu.name}, which this machine does not have. {_REPLAN}")
    running.check_files(key, layout)
    if any(revisions.of(module) != revision for module, revision in key.code.items()):
        raise PipelineError(f"trt-pipeline has changed since the plan was made. {_REPLAN}")
    for stage, name in key.reads():
        earlier = layout.recorded(stage, name)
        if stage != "report" and not (earlier and stamps.made_by(layout.output(stage, name), earlier)):
            raise PipelineError(f"the output of {stage}@{name} is missing or out of date. {_REPLAN}")


def check_host(key: Key, host: Host) -> None:
    """Refuse a job that builds engines, where none can be built."""
    settings, build = key.settings, key.settings.build
    if not build:
        return
    if obstacle := host.obstacle(build, settings.engine_precision, repairs_engines=settings.conversion is not None):
        raise PipelineError(f"{obstacle}. Fetch the engine with `dvc pull`, or mark it `optional: true`.")
    if settings.tensorflow != paths.named(build.path).external_version(build, host):
        raise PipelineError(f"it was planned for TensorFlow {settings.tensorflow} in {build.python}. {_REPLAN}")


def _check_libraries(key: Key, host: Host) -> None:
    wrong = {
        name: planned
        for name, planned in key.libraries.items()
        if not planned or planned != host.libraries.version(name)
    }
    if not wrong:
        return
    found = ", ".join(f"{name} {host.libraries.version(name) or 'is not installed'}" for name in wrong)
    pins = " ".join(
        _PACKAGES.get(name, name.replace("_", "-")) + (f"=={version}" if version else "")
        for name, version in wrong.items()
    )
    thaw = ", or unset TRT_PIPELINE_FROZEN" if host.frozen else ""
    raise PipelineError(
        f"it has to run, and this machine lacks the planned libraries ({found}). "
        f"Install them (`pip install {pins}`), or fetch the stage's output with `dvc pull`{thaw}."
    )
