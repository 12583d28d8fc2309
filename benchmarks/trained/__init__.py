"""Trained hub models, from a name and real samples to an engine and its answers."""
