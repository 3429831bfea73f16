"""Drops a function's reads of variables whose values nothing uses."""

from dataclasses import dataclass


@dataclass
class Settings:
    pass
