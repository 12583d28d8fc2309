"""`trt-pipeline fleet`: do what `dvc repro` would, side by side, on this machine or on a Ray cluster."""

from pipeline.fleet.session import run

__all__ = ["run"]
