"""The passes that a config may name: the built-in ones, and those that plugins register."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from omegaconf import OmegaConf

from graphopt.config.files import CONF_DIR, read_yaml

type PassFunction = Callable[[Any, Any, Any], None]  # of a graph, its settings and its report


@dataclass(frozen=True)
class Pass:
    settings: type  # a dataclass
    defaults: dict[str, Any]  # of its fields, and of `enabled`
    function: PassFunction


@functools.cache
def registered() -> dict[str, Pass]:
    """By name. Only running a pass imports TensorFlow."""
    files = sorted((CONF_DIR / "passes").glob("*.yaml"))
    return {
        file.stem: _built_in(
            f"graphopt.passes.{file.stem}", OmegaConf.to_container(read_yaml(file))
        )
        for file in files
    }


def _built_in(package: str, defaults: Any) -> Pass:
    def function(graph: Any, settings: Any, report: Any) -> None:
        import_module(f"{package}.run").run(graph, settings, report)

    return Pass(import_module(package).Settings, defaults, function)


def pass_defaults() -> dict[str, Any]:
    """The `passes` section of a config that changes nothing."""
    return {"passes": {name: each.defaults for name, each in registered().items()}}
