"""Whole jobs, from raw samples to answers, beside the libraries that users run today."""
