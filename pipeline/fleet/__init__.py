"""Run DVC's stages as Ray tasks. DVC gives their commands and their order, and Ray chooses the machines."""
