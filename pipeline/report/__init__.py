"""Metrics, the reports made from them, the gate, and the Triton repository."""
