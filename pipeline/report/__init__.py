"""Metrics, the terminal table, and the gate."""
