"""ONNX work: files, canonical form, simplification, lint, and running a graph on the CPU."""
