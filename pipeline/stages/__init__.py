"""The DVC driver: `python -m pipeline.stages.<stage>` runs one step of the workflow for a project.

The report, the gate and the package exist only in a project, so their work is here too.
"""
