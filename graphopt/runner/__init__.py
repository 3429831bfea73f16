"""One experiment: load, optimize, verify, time, write."""

from graphopt.runner.runner import Runner

__all__ = ["Runner"]
