"""With no GPU, the graph that an engine was built from stands in for it. All around the engine is the real code."""

from pathlib import Path

from support import HAS_GPU

from pipeline.graph import cpu
from pipeline.runtime import Engine, Manifest
from pipeline.runtime.session import Session
from pipeline.runtime.signature import Signature


class GraphEngine:
    has_device_time = False

    def __init__(self, folder, *_, **__):
        self.manifest = Manifest.load(Path(folder))
        graph = Path(str(folder).replace("artifacts/engines", "artifacts/precision"), "model.onnx")
        self._run, self._signature = cpu.faithful_runner(graph), Signature(self.manifest)

    def __call__(self, feed):
        self._signature.profile(self._signature.call(feed))
        return self._run(feed)

    def session(self):
        def step(inputs, state):
            outputs = self(inputs)
            state.update({name: outputs.pop(output) for name, output in self.manifest.state.items()})
            return outputs

        return Session(self.manifest, step)

    def to_device(self, feed):
        return feed

    def close(self):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def stand_in(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(Engine, "load", GraphEngine)
