"""The errors that a user can cause. Each message names its cause in a line or two."""


class GraphOptError(Exception):
    """Base of every error that a user can cause."""


class ConfigError(GraphOptError):
    """A setting, an override or a rule file is wrong."""


class GraphError(GraphOptError):
    """A graph, or a file that should hold one, cannot be used."""


class PassError(GraphOptError):
    """A pass has a fault of its own. The library calls then keep the original."""


class WorkloadError(GraphOptError):
    """A workload cannot be built, initialised or fed."""


class ClusterError(GraphOptError):
    """A task is absent, lost or too slow, or the cluster does not fit the graph."""


class VerificationError(GraphOptError):
    """The optimized graph does not compute what the original does."""


class OutputError(GraphOptError):
    """A result cannot be written or recorded."""
