"""Benchmarks. Run each as `python -m benchmarks.NAME --data DIR`; docs/figures.md holds the results."""
