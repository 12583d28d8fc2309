"""A folder with params.yaml: its plan, its key files, and what DVC knows of it."""
