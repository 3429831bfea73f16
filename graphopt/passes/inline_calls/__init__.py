"""Replaces calls with their functions' nodes, so that the passes see across them."""

from dataclasses import dataclass


@dataclass
class Settings:
    pass
