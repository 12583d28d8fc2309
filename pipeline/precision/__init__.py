"""Lower a graph's precision."""
