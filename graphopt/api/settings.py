"""The settings of a library call."""

import os
from collections.abc import Sequence

import tensorflow as tf
from omegaconf import OmegaConf

from graphopt.config.files import parse_yaml
from graphopt.config.loading import Source, load_optimizer_config
from graphopt.config.optimizer import OptimizerConfig
from graphopt.config.run import RunConfig
from graphopt.errors import ConfigError


def load_settings(overrides: Sequence[str], config: Source) -> OptimizerConfig:
    """A path with a scheme, such as gs://, is read through TensorFlow's file systems."""
    if isinstance(config, str | os.PathLike) and "://" in (path := os.fspath(config)):
        try:
            with tf.io.gfile.GFile(path, "rb") as file:
                config = OmegaConf.to_container(parse_yaml(file.read(), path))  # type: ignore[assignment]
        except tf.errors.OpError as error:
            raise ConfigError(f"cannot read {path}: {error.message or 'no such file'}") from None
    return load_optimizer_config(overrides, config)


def is_disabled(config: Source) -> bool:
    """The command is there to measure graphopt, so it is never switched off."""
    return _is_set("GRAPHOPT_DISABLE") and not isinstance(config, RunConfig)


def is_strict(config: OptimizerConfig) -> bool:
    return _is_set("GRAPHOPT_STRICT") or isinstance(config, RunConfig)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")
