"""Tools for developers of trt-pipeline."""
