"""Print the seconds from `Engine.load` to the first result, in a new process: python -m benchmarks.start FOLDER"""

import sys
import time

import numpy as np

from pipeline.runtime import Engine, Manifest, cuda, trt


def main(folder: str, *flags: str) -> None:
    manifest = Manifest.load(folder)
    feed = {t.name: np.ones(manifest.profiles[0].shapes[t.name].opt, t.dtype) for t in manifest.inputs}
    if "--cuda-running" in flags:  # as in a server that loads its second engine
        cuda.describe()
        cuda.Device(0)
        trt.load(manifest.backend)
    start = time.perf_counter()
    with Engine.load(folder) as engine:
        engine(feed)
        print(round(time.perf_counter() - start, 3))


if __name__ == "__main__":
    main(*sys.argv[1:])
