"""The work itself, as plain functions: save, reference, export, simplify, precision, build, validate and benchmark.

A step is given typed inputs and an empty folder to write to. It knows nothing of params.yaml, keys or DVC.
`pipeline.stages` drives the steps for a project, and `pipeline.api` drives them in one process.
"""
