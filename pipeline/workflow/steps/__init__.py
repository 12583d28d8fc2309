"""The work of each step. Its `run` takes a job, reads its settings from the job's key, and fills an empty folder."""
