"""Reads a scalar variable once where a function reads it many times at the same point."""

from dataclasses import dataclass


@dataclass
class Settings:
    pass
