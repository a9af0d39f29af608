"""The workloads and timing code that scripts/benchmark.py runs."""
