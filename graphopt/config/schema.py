"""Checks plain settings against a dataclass schema, with errors of a line or two."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any, cast, get_origin, get_type_hints

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from graphopt.errors import ConfigError


def validate[Schema](schema: type[Schema], settings: DictConfig, **sections: type) -> Schema:
    """`settings` as an instance of `schema`, whose own checks then run.

    `sections` gives a narrower schema for the top-level keys that it names.
    Hydra lets `+misspelled.key=1` through, so this runs after it has composed a config.
    """
    with short_errors():
        plain = OmegaConf.to_container(settings)
        _check_nesting(schema, plain, "", **sections)
        typed = OmegaConf.structured(schema)
        for name, section in sections.items():
            typed[name] = OmegaConf.structured(section)
        return cast(Schema, OmegaConf.to_object(OmegaConf.merge(typed, plain)))


def _check_nesting(schema: Any, value: Any, key: str, **sections: type) -> None:
    """OmegaConf names no key when a section, a list and a single value are mixed up."""
    if isinstance(value, str) and "${" in value:
        return
    if is_dataclass(schema):
        names = [field.name for field in fields(schema)]
        if not isinstance(value, dict):
            raise ConfigError(f"{key} is a section; set one of its keys: {', '.join(names)}")
        types = get_type_hints(schema) | sections
        for name, inner in value.items():
            path = f"{key}.{name}" if key else str(name)
            if name not in names:
                raise unknown("key", path, names)
            _check_nesting(types[name], inner, path)
    elif get_origin(schema) is list and not isinstance(value, list):
        raise ConfigError(f"{key} must be a list, as in '{key}=[{value}]'")


def unknown(kind: str, name: str, choices: Iterable[object]) -> ConfigError:
    """The error for a dotted `name` whose last part is none of `choices`."""
    known = [str(choice) for choice in choices]
    parent, dot, last = name.rpartition(".")
    for close in difflib.get_close_matches(last, known, n=1, cutoff=0.7):
        return ConfigError(f"unknown {kind} {name!r}; did you mean {parent + dot + close!r}?")
    hint = f"; choose from {', '.join(known)}" if known else ""
    return ConfigError(f"unknown {kind} {name!r}{hint}")


@contextmanager
def short_errors() -> Iterator[None]:
    """Turns OmegaConf's errors into ConfigErrors that name the key."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise explain(error) from None


def explain(error: OmegaConfBaseException) -> ConfigError:
    key = error.full_key or ""
    if isinstance(error, MissingMandatoryValue):
        return ConfigError(f"{key} needs a value")
    if isinstance(error, ConfigAttributeError | ConfigKeyError) and isinstance(
        error.parent_node, DictConfig
    ):
        section = cast(dict[str, Any], OmegaConf.to_container(error.parent_node))
        section.pop("hydra", None)
        prefix = key.removesuffix(str(error.key))
        for deeper in flatten(section, prefix):  # as when a run's short name is typed back in
            if deeper.endswith(f".{error.key}"):
                return ConfigError(f"unknown key {key!r}; did you mean {deeper!r}?")
        return unknown("key", key, section)
    cause = str(error).partition("\n")[0]
    return ConfigError(f"{key}: {cause}" if key else cause)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def plain(settings: Any) -> Any:
    """As YAML can hold them. A plugin's settings may have paths and enums."""
    return json.loads(
        json.dumps(settings, default=lambda v: v.name if isinstance(v, Enum) else str(v))
    )


def redact(text: str) -> str:
    """`text` without the credentials of any URI in it."""
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    return re.sub(r"(?i)([?&;]\w*(?:password|pwd|token|secret)=)[^&;\s'\"]+", r"\1***", text)
