"""Keeps results: in a folder, in MLflow and as reports that people can read."""
