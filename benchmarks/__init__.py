"""Benchmarks. `python -m benchmarks` compares mcpipe with its peers in one run."""
