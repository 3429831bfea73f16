"""Schemas of the settings, whose defaults are in `conf/`. Nothing here imports TensorFlow."""
