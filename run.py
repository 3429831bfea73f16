"""Optimizes a workload, checks it, times it and records the result. See `python run.py --help`."""

from graphopt.cli import main

if __name__ == "__main__":
    main()
