"""Reads a remote variable once before a loop that only reads it, instead of in every iteration."""

from dataclasses import dataclass


@dataclass
class Settings:
    pass
