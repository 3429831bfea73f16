"""Runs steps on TensorFlow's distributed runtime: clusters, sessions, verification and timing.

The modules that describe and start clusters import without TensorFlow.
"""
