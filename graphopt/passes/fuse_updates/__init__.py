"""Makes optimizers' updates touch less memory with fewer ops, going by their arithmetic alone."""

from dataclasses import dataclass


@dataclass
class Settings:
    min_bytes: int
