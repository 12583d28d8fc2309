"""ONNX work: files, canonical form, simplification, lint, and running a graph on the CPU."""

import os

# ONNX Runtime reads this as it loads. Otherwise it writes a device id to the home folder, and uploads usage events.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
