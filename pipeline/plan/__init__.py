"""Keys, stamps, and why something is stale. Nothing here imports a framework."""
