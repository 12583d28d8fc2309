"""Convert an inference model with paddle2onnx."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

import onnx_ir as ir

from pipeline.errors import PipelineError
from pipeline.graph import edit, files
from pipeline.sources.paddle import PARAMETERS

DEFAULT_OPSET = 17
# Its own optimizers are left out: `simplify` does that work, and checks it.
_SCRIPT = """
import sys, paddle2onnx
program, parameters, target, opset = sys.argv[1:]
graph = paddle2onnx.export(program, parameters, opset_version=int(opset), enable_onnx_checker=False)
open(target, "wb").write(graph)
"""


def convert(program: Path, opset: int = DEFAULT_OPSET) -> ir.Model:
    """It runs in another process, as it aborts on an operator that it lacks."""
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, files.MODEL)
        arguments = map(str, (program.absolute(), program.with_suffix(PARAMETERS).absolute(), target, opset))
        done = subprocess.run(
            [sys.executable, "-W", "ignore", "-c", _SCRIPT, *arguments],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode or not target.stat().st_size:
            said = [line for line in done.stdout.splitlines() if "ERROR" in line or "Error" in line]
            listed = "".join(f"\n  {line.strip()[:300]}" for line in list(dict.fromkeys(said))[:6])
            raise PipelineError(
                f"paddle2onnx cannot convert {program.name}:{listed}\n"
                "Check that the files are whole, and rewrite any operator that is named."
            )
        edit.name_nodes(model := files.load(target))
    return model
