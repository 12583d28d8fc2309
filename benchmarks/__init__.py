"""Measurements. Each module is a command, and docs/performance.md says what it measures."""

import importlib.util
import os

# Polygraphy reads this when it is first imported, which ModelOpt may do.
os.environ.setdefault("POLYGRAPHY_USE_TENSORRT_RTX", "0" if importlib.util.find_spec("tensorrt") else "1")
