"""Measurements. Each module is a command, and docs/performance.md says what it measures."""
