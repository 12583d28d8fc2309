"""The way from a model to a checked engine. `declarations` lists each step, and `steps` does its work.

A driver only decides where a job runs and where its files go: `pipeline.api` in one process, `pipeline.stages` under
DVC, and `pipeline.fleet` on Ray. All but `steps` is light, as `plan` imports it on every `dvc repro`.
"""
