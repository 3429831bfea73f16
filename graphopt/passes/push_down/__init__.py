"""Moves work on a table's rows to the host that holds the table, where that cuts the bytes sent."""

from dataclasses import dataclass


@dataclass
class Settings:
    pass
