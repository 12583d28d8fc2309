"""One thin module per DVC stage. Each runs as `python -m pipeline.stages.<stage>`."""
