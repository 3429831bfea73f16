"""Tasks, sessions and their health.

The modules that describe and start clusters import without TensorFlow.
"""
