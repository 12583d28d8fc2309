"""The DVC driver: one thin module per stage, each run as `python -m pipeline.stages.<stage>`.

A stage turns its job's key into the arguments of a step. It imports that step only when it runs, as DVC also starts
it for jobs that have nothing to do.
"""
