"""The parts of `scripts/benchmark.py`: its cases, how each is measured, and its tables."""
