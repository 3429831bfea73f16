"""Builds configs in Python from the same files and words that the command takes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from omegaconf import DictConfig, OmegaConf

from graphopt.config.cluster import WorkerConfig
from graphopt.config.files import find_experiment, read_yaml
from graphopt.config.optimizer import (
    OptimizerConfig,
    optimizer_defaults,
    plugins_in,
    validate_with_passes,
)
from graphopt.config.plugins import load_plugins
from graphopt.config.registry import pass_defaults
from graphopt.config.run import RunConfig, to_run_config
from graphopt.config.schema import short_errors
from graphopt.errors import ConfigError

if TYPE_CHECKING:
    from hydra.core.override_parser.types import Override

_OPTIMIZER_KEYS = {field.name for field in fields(OptimizerConfig)}
_COMMAND_KEYS = {field.name for field in fields(RunConfig)} - _OPTIMIZER_KEYS | {"hydra", "cluster"}
_GPUS = "cluster.gpus"  # the one key of the cluster that bears on the rewrite


type Source = str | os.PathLike[str] | Mapping[str, Any] | OptimizerConfig | None


def load_optimizer_config(overrides: Sequence[str] = (), config: Source = None) -> OptimizerConfig:
    """The defaults, then `config`, then an `experiment=` among `overrides`, then the others.

    Only Hydra's parser is used, so this also works inside the caller's own Hydra app.
    """
    words = _parse(overrides)
    if isinstance(config, OptimizerConfig) and not words:
        return config
    with short_errors():
        layers = [] if config is None else [_given(config)]
        experiments = [word.value() for word in words if word.key_or_group == "experiment"]
        if experiments and experiments[-1] is not None:
            layers.append(_given(find_experiment(str(experiments[-1]))))
        listed = [{"plugins": word.value()} for word in words if word.key_or_group == "plugins"]
        chosen = OmegaConf.merge(optimizer_defaults(), *layers, *listed)
        load_plugins(plugins_in(cast(DictConfig, chosen)))
        others = pass_defaults() | {"cluster": asdict(WorkerConfig())}
        settings = cast(DictConfig, OmegaConf.merge(others, chosen))
        OmegaConf.set_struct(settings, True)
        for word in words:
            if word.key_or_group != "experiment":
                OmegaConf.update(settings, word.key_or_group, word.value())
    return validate_with_passes(OptimizerConfig, settings)


def _given(config: Source) -> DictConfig:
    match config:
        case OptimizerConfig():
            return _optimizer_part(OmegaConf.create(config.to_dict()), "config")
        case DictConfig():  # perhaps a section of the caller's own, whose references go outside it
            return _given(cast(dict[str, Any], OmegaConf.to_container(config, resolve=True)))
        case Mapping():
            return _optimizer_part(OmegaConf.create(dict(config)), "config")
        case str() | os.PathLike():
            return _optimizer_part(read_yaml(Path(config).expanduser()), config)
    raise ConfigError(f"config takes a YAML file's path or a dict, not a {type(config).__name__}")


def load_run_config(overrides: Sequence[str] = ()) -> RunConfig:
    """The config that the command would run with these words."""
    from graphopt.config.composer import Composer  # Hydra is slow to import

    return to_run_config(Composer(overrides).compose())


def _parse(overrides: Sequence[str]) -> list[Override]:
    if isinstance(overrides, str) or not all(isinstance(word, str) for word in overrides):
        raise ConfigError(f"overrides must be a list of 'key=value' strings, not {overrides!r}")
    if not overrides:
        return []
    from graphopt.config.overrides import how_to_quote, parse_override  # Hydra is slow to import

    words = [parse_override(word) for word in overrides]
    for word in words:
        if word.is_sweep_override():
            raise ConfigError(
                f"{word.input_line} is a sweep, which only the command runs. {how_to_quote(word)}"
            )
        key = word.key_or_group
        if key != _GPUS and key.replace("/", ".").split(".")[0] in _COMMAND_KEYS:
            raise ConfigError(f"{word.input_line} applies only to the command, not to this call")
        if word.is_delete() and word.key_or_group != "experiment":
            raise ConfigError(f"{word.key_or_group} needs a value")
    return words


def _optimizer_part(settings: DictConfig, source: object) -> DictConfig:
    """What a library call takes from an experiment: all but the workload, cluster and so on."""
    plain = cast(dict[str, object], OmegaConf.to_container(settings))
    defaults = plain.pop("defaults", [])
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        chooses_groups = isinstance(entry, dict) and all(
            str(key).startswith("override ") for key in entry
        )
        if entry != "_self_" and not chooses_groups:
            raise ConfigError(f"{source} includes {entry!r}, which only the command can follow")
    part = OmegaConf.create({k: v for k, v in plain.items() if k not in _COMMAND_KEYS})
    if (gpus := OmegaConf.select(settings, _GPUS)) is not None:
        OmegaConf.update(part, _GPUS, gpus)
    return part
