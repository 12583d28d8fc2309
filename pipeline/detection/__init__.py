"""Boxes: their labels, NMS on the host and inside an engine, and how detectors are compared."""
