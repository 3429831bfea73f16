"""Moves work on a variable to the host that holds it, where that cuts the bytes sent."""

from dataclasses import dataclass


@dataclass
class Settings:
    pass
