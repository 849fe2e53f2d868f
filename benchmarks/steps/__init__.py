"""Whole optimizer steps against other libraries: `python -m benchmarks.steps`."""
