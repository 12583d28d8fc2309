"""Measure what a command uses. It needs Linux."""

import os
import subprocess
import sys
import time
from pathlib import Path


def of_module(*arguments: str, cwd: Path) -> tuple[float, int]:
    """Run `python -m`. Return the seconds, and the peak resident bytes of the largest process, with mapped files."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", *arguments], cwd=cwd)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024
