"""Benchmarks. `python -m benchmarks [SUITE ...]` runs them; see docs/benchmarks.md."""
