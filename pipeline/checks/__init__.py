"""Comparing outputs, and timing."""
