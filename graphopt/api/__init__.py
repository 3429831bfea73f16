"""The library calls: one for graphs, one for `tf.function`s."""

from graphopt.api.functions import OptimizedFunction, optimize, optimize_fit
from graphopt.api.graphs import Optimized, optimize_graph

__all__ = ["Optimized", "OptimizedFunction", "optimize", "optimize_fit", "optimize_graph"]
