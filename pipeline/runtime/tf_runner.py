"""Run a TF-TRT model: here if this is the TensorFlow that converted it, and otherwise in that one's interpreter."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import EngineError, InputError, summary
from pipeline.runtime import tf_server
from pipeline.runtime.manifest import Manifest

FOLDER = "saved_model"
_ASK_VERSION = (
    "from importlib import metadata as m; "
    "print(*(d.version for d in m.distributions() if d.name in ('tensorflow', 'tensorflow-cpu', 'tensorflow_cpu')))"
)


def interpreter(python: str) -> Path:
    """Return the interpreter of an environment, or the path itself. TRT_PIPELINE_TF_PYTHON overrides it."""
    path = Path(os.environ.get("TRT_PIPELINE_TF_PYTHON") or python).absolute()
    return path / ("Scripts/python.exe" if os.name == "nt" else "bin/python") if path.is_dir() else path


def command(python: str, script: str) -> list[str]:
    """Isolated, so that neither our PYTHONPATH nor the script's neighbours hide its modules."""
    return [str(interpreter(python)), "-I", script]


def environment() -> dict[str, str]:
    """Left to itself, TensorFlow takes all of the GPU's free memory from other programs."""
    return {"TF_FORCE_GPU_ALLOW_GROWTH": "true", **os.environ}


@functools.cache
def tensorflow_version(python: Path) -> str | None:
    try:
        asked = subprocess.run([python, "-I", "-c", _ASK_VERSION], capture_output=True, text=True, check=False)
    except OSError:
        return None
    return next(iter(asked.stdout.split()), None)


class TfRunner:
    has_device_time = False

    def __init__(self, folder: Path, content: bytes, manifest: Manifest, device: int) -> None:
        self._manifest = manifest
        self._process: subprocess.Popen[bytes] | None = None
        wanted, python = manifest.toolchain["tensorflow"], manifest.options["python"]
        if tensorflow_version(Path(sys.executable)) == wanted:
            with self._explained():
                self._run = self._explained()(tf_server.load(str(folder / FOLDER), device))
            return
        if tensorflow_version(interpreter(python)) != wanted:
            raise EngineError(
                f"Engine '{manifest.name}' needs TensorFlow {wanted} with TF-TRT, which neither this Python nor "
                f"{interpreter(python)} has. Set TRT_PIPELINE_TF_PYTHON to an environment that has it."
            )
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._process = subprocess.Popen(
            [*command(python, tf_server.__file__), str(folder / FOLDER), str(device)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment(),
        )
        self._run = self._ask
        self._ask(None)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise EngineError(f"Engine '{self._manifest.name}' failed in TensorFlow: {summary(error)}") from error

    def _ask(self, arrays: Sequence[Any] | None) -> list[Any]:
        assert self._process and self._process.stdin and self._process.stdout
        try:
            if arrays is not None:
                tf_server.send(self._process.stdin, arrays)
            results, error = tf_server.receive(self._process.stdout)
        except (EOFError, OSError):
            results, error = [], "its process ended."
        except KeyboardInterrupt:
            self._process.kill()  # or the next call would read this one's answer
            raise
        if error:
            self._log.seek(0)  # only the log says why an engine has failed
            said = "".join(f"\n  {line}" for line in self._log.read().decode(errors="replace").splitlines()[-3:])
            raise EngineError(f"Engine '{self._manifest.name}' failed in TensorFlow: {error}{said}")
        return results

    def accept(self, name: str, value: Any) -> Any:
        raise InputError(f"'{name}' is on the GPU, and a TF-TRT engine takes NumPy arrays only.")

    def run(self, arrays: Sequence[Any], out: Mapping[str, Any]) -> list[Any]:
        for name, array in out.items():
            self.accept(name, array)
        return self._run(arrays)

    def device_time(self, arrays: Sequence[Any], runs: int) -> float:
        raise EngineError("TensorFlow does not tell the GPU's own time for a TF-TRT engine.")

    def close(self) -> None:
        if self._process:
            with contextlib.suppress(OSError):
                self._process.communicate()
            self._log.close()


RUNNER = TfRunner
