"""Checks for settings, with errors that name the key."""

from collections.abc import Sequence

from graphopt.errors import ConfigError

MAX_SHARDS = 1024


def at_least(key: str, value: float, least: float) -> None:
    if not value >= least:
        raise ConfigError(f"{key} must be at least {least}, not {value}")


def within(key: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise ConfigError(f"{key} must be from {least} to {most}, not {value}")


def local_path(key: str, value: str | None) -> None:
    """`gs://bucket` would otherwise become a local folder named `gs:`."""
    if value and "://" in value:
        raise ConfigError(f"{key} takes a path on this machine, not {value}")


def one_of(key: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ConfigError(f"{key} must be one of {', '.join(choices)}, not {value!r}")
