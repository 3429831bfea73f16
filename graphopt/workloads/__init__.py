"""Sources of graphs and batches. TensorFlow is imported only when one is loaded."""

from importlib import import_module

from graphopt.config.workloads import WorkloadConfig
from graphopt.workloads.workload import Call, Feed, StrategyWorkload, Target, Workload

__all__ = ["Call", "Feed", "StrategyWorkload", "Target", "Workload", "load_workload"]

# The module whose `load(config, target)` makes each workload.
_LOADERS = {
    "criteo": "builtin.ranking",
    "criteo_tf2": "builtin.criteo_tf2",
    "many_features": "builtin.ranking",
    "wide_deep": "builtin.wide_deep",
    "keras_tables": "builtin.keras_tables",
    "towers": "builtin.towers",
    "file": "from_file",
    "python": "from_factory",
}


def load_workload(config: WorkloadConfig, target: Target) -> Workload | StrategyWorkload:
    """Builds or reads the workload. Needs no cluster, and raises the user's mistakes now."""
    if target.op_libraries:
        from graphopt.graph.ops import load_libraries

        load_libraries(target.op_libraries)
    loader = import_module(f"{__name__}.{_LOADERS[config.name]}")
    workload: Workload | StrategyWorkload = loader.load(config, target)
    return workload
