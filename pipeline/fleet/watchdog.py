"""Run a stage's command for as long as this process's input stays open, so that it never outlives its worker.

Usage: python -m pipeline.fleet.watchdog SCRATCH COMMAND
"""

import contextlib
import os
import shutil
import subprocess
import sys
import threading

KILLED = 137  # as a shell reports SIGKILL
_INNER = "--inner"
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


def _run(scratch: str, command: str, *flags: str) -> int:
    if _INNER not in flags:  # Ray kills a leaving worker's own children outright, and spares theirs
        return subprocess.call([sys.executable, "-m", __spec__.name, scratch, command, _INNER])
    process = subprocess.Popen(command, shell=True, stdin=subprocess.DEVNULL)  # as DVC runs it
    threading.Thread(target=_end_with_worker, args=(scratch,), daemon=True).start()
    status = process.wait()
    _leaving.acquire()
    return status


if __name__ == "__main__":
    ended = _run(*sys.argv[1:])
    sys.exit(128 - ended if ended < 0 else ended)
