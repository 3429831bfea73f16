"""`graphopt.compare`: the runner's verification and timing, inside the user's own job."""

from graphopt.comparison.result import Comparison
from graphopt.comparison.run import compare

__all__ = ["Comparison", "compare"]
