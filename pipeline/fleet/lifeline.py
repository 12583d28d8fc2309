"""Run a stage's command for as long as this process's input stays open, so that it never outlives its worker.

Usage: python -m pipeline.fleet.lifeline SCRATCH COMMAND
"""

import contextlib
import os
import shutil
import subprocess
import sys
import threading

KILLED = 137  # as a shell reports SIGKILL
_leaving = threading.Lock()  # so that the end of the command does not cut the clearing up short


def _end_with_worker(scratch: str) -> None:
    os.read(0, 1)
    import psutil

    _leaving.acquire()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(KILLED)


if __name__ == "__main__":
    process = subprocess.Popen(sys.argv[2], shell=True, stdin=subprocess.DEVNULL)  # as DVC runs it
    threading.Thread(target=_end_with_worker, args=(sys.argv[1],), daemon=True).start()
    status = process.wait()
    _leaving.acquire()
    sys.exit(128 - status if status < 0 else status)
