"""Writes a config out again: as tracked parameters, and as YAML that loads as an experiment."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import yaml
from omegaconf import ListConfig

from graphopt.config.files import CONF_DIR, read_yaml
from graphopt.config.run import RunConfig
from graphopt.config.schema import flatten, redact


def as_text(value: object) -> str:
    """A value as it is written on the command line."""
    if isinstance(value, list | ListConfig):
        return f"[{','.join(map(as_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def parameters(config: RunConfig) -> dict[str, str]:
    """Every setting that bears on a result, by its dotted key."""
    flat = flatten(config.to_dict()).items()
    return {key: redact(as_text(value)) for key, value in flat if not key.startswith("tracking.")}


def config_yaml(config: RunConfig) -> str:
    """The whole resolved config."""
    return _experiment(config, config.to_dict())


def winner_yaml(config: RunConfig, swept: Collection[str]) -> str:
    """The passes' settings, and what else it takes to run them as a sweep did.

    Unchanged workload and cluster keys are left out, so that the file also serves other ones.
    """
    whole = config.to_dict()
    keys = "plugins", "bind_variables", "prepare", "pipeline", "passes"
    settings = {key: whole[key] for key in keys}
    for group, option in _groups(config).items():
        defaults = read_yaml(CONF_DIR / group / f"{option}.yaml")
        settings[group] = {k: v for k, v in whole[group].items() if defaults.get(k, v) != v}
    for group in ("verify", "timing"):
        settings[group] = {k: v for k, v in whole[group].items() if f"{group}.{k}" in swept}
    return _experiment(config, {key: value for key, value in settings.items() if value != {}})


def _groups(config: RunConfig) -> dict[str, str]:
    return {"workload": config.workload.name, "cluster": config.cluster.kind}


def _experiment(config: RunConfig, settings: Mapping[str, Any]) -> str:
    defaults = [{f"override /{group}": option} for group, option in _groups(config).items()]
    text = yaml.safe_dump({"defaults": defaults, **settings}, sort_keys=False, allow_unicode=True)
    return redact(text)
