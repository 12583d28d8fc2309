"""The TensorRT builder."""
