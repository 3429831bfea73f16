"""One folder a pass. Passes never import one another.

A folder's `__init__.py` holds its `Settings` and their checks, and imports no TensorFlow. Its
`run.py` holds `run(graph, settings, report)`. `conf/passes/<folder>.yaml` holds its defaults, and
makes it known.
"""
