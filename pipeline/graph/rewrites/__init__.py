"""Passes that change a graph and keep its results. `registry.REWRITES` names those that users can skip."""
