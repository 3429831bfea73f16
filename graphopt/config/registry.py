"""The passes that a config may name: the built-in ones, and those that plugins register."""

import functools
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields, is_dataclass
from importlib import import_module
from keyword import iskeyword
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from graphopt.config.files import CONF_DIR, read_yaml
from graphopt.config.schema import plain, short_errors
from graphopt.errors import ConfigError

type PassFunction = Callable[[Any, Any, Any], None]  # of a graph, its settings and its report


@dataclass(frozen=True)
class Pass:
    settings: type  # a dataclass
    defaults: dict[str, Any]  # of its fields, and of `enabled`
    function: PassFunction
    built_in: bool = False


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

    return Pass(import_module(package).Settings, defaults, function, built_in=True)


def pass_defaults() -> dict[str, Any]:
    """The `passes` section of a config that changes nothing."""
    return {"passes": {name: each.defaults for name, each in registered().items()}}


def register_pass[F: PassFunction](name: str, settings: type) -> Callable[[F], F]:
    """Makes the decorated `function(graph, settings, report)` a pass that `pipeline` can name.

    `settings` is a dataclass with a default for each field, which becomes `passes.<name>.<field>`.
    """
    if not (isinstance(name, str) and name.isascii() and name.isidentifier() and name[0] != "_"):
        raise ConfigError(f"a pass's name is a word such as my_pass, not {name!r}")
    if iskeyword(name) or hasattr(dict, name) or name == "functions":
        raise ConfigError(f"the name {name!r} is reserved; choose another for the pass")
    defaults = {"enabled": True} | _defaults_of(name, settings)

    def register(function: F) -> F:
        # One file may be imported twice: by the program, and as a plugin.
        if name in registered() and _source(registered()[name].function) != _source(function):
            raise ConfigError(f"the pass name {name!r} is in use; choose another")
        registered()[name] = Pass(settings, defaults, function)
        return function

    return register


def _defaults_of(name: str, settings: type) -> dict[str, Any]:
    if not (isinstance(settings, type) and is_dataclass(settings)):
        raise ConfigError(f"the settings of the pass {name} must be a dataclass, not {settings!r}")
    for field in fields(settings):
        if field.name == "enabled":
            raise ConfigError(f"passes.{name}.enabled is graphopt's own key; leave it out")
        if field.default is MISSING and field.default_factory is MISSING:
            raise ConfigError(f"passes.{name}.{field.name} needs a default")
    with short_errors():
        return cast(dict[str, Any], plain(OmegaConf.to_container(OmegaConf.structured(settings))))


def _source(function: Any) -> object:
    code = getattr(function, "__code__", None)
    return (Path(code.co_filename).absolute(), code.co_qualname) if code else function
