"""The library calls: for `tf.function`s, Keras models, monitored sessions and graphs."""

from graphopt.api.fit import optimize_fit
from graphopt.api.functions import OptimizedFunction, optimize
from graphopt.api.gpus import reserve_streams
from graphopt.api.graphs import Optimized, optimize_graph
from graphopt.api.hook import session_hook

__all__ = [
    "Optimized",
    "OptimizedFunction",
    "optimize",
    "optimize_fit",
    "optimize_graph",
    "reserve_streams",
    "session_hook",
]
