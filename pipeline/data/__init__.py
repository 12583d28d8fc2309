"""Samples: reading them as a stream, learning a model's inputs from them, and fitting them to test shapes."""
