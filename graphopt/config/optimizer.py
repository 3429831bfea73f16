"""What decides how a graph is rewritten. The defaults are in `conf/optimizer.yaml`."""

import functools
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, make_dataclass
from typing import Any, cast, get_type_hints

from omegaconf import DictConfig, ListConfig

from graphopt.config.checks import local_path
from graphopt.config.cluster import WorkerConfig
from graphopt.config.files import CONF_DIR, read_yaml
from graphopt.config.plugins import load_plugins
from graphopt.config.registry import registered
from graphopt.config.schema import plain, short_errors, unknown, validate
from graphopt.errors import ConfigError


class Section(dict[str, Any]):
    """Checked values, as attributes too. Plain data, so another process needs no plugin for it."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]


@dataclass
class OptimizerConfig:
    plugins: list[str]
    dump: str | None
    bind_variables: bool
    prepare: list[str]
    pipeline: list[str]
    passes: Any  # a Section of Sections, once it is checked
    cluster: WorkerConfig

    def __post_init__(self) -> None:
        local_path("dump", self.dump)
        self.passes = Section(
            {name: Section(vars(each)) for name, each in vars(self.passes).items()}
        )
        for key, names in {"prepare": self.prepare, "pipeline": self.pipeline}.items():
            for name in names:
                if name not in self.passes:
                    raise ConfigError(f"{key}: {unknown('pass', name, self.passes)}")
        for name in self.passes:
            self.settings(name)

    def settings(self, name: str) -> Any:
        """The pass's own dataclass, whose checks run now."""
        values = {key: value for key, value in self.passes[name].items() if key != "enabled"}
        load_plugins(self.plugins)  # a config may have come from another process
        try:
            return registered()[name].settings(**values)
        except (ValueError, AssertionError) as error:
            raise ConfigError(f"passes.{name}: {error}") from None

    def enabled(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.passes[name].enabled]

    def runs(self, name: str) -> bool:
        return name in self.enabled(self.pipeline)

    @property
    def is_default(self) -> bool:
        """Whether the user has asked for nothing in particular."""
        chosen = (self.passes[name] == registered()[name].defaults for name in self.pipeline)
        return self.pipeline == list(optimizer_defaults().pipeline) and all(chosen)

    def to_dict(self) -> dict[str, Any]:
        return cast(dict[str, Any], plain(asdict(self)))


@functools.cache
def optimizer_defaults() -> DictConfig:
    return read_yaml(CONF_DIR / "optimizer.yaml")


def validate_with_passes[C: OptimizerConfig](
    schema: type[C], settings: DictConfig, **sections: type
) -> C:
    """Plugins come first, since a launcher's process has not seen them yet."""
    load_plugins(plugins_in(settings))
    return validate(schema, settings, passes=_passes_schema(), **sections)


def plugins_in(settings: DictConfig) -> list[object]:
    """None if the key is malformed, which the schema then reports."""
    with short_errors():
        listed = settings.get("plugins")
        return list(listed) if isinstance(listed, ListConfig) else []


def _passes_schema() -> type:
    """A dataclass with a section for each registered pass: `enabled`, and its own keys."""

    def section(settings: type) -> type:
        types = get_type_hints(settings)
        own = [(field.name, types[field.name]) for field in fields(settings)]
        return make_dataclass(settings.__name__, [("enabled", bool), *own])

    return make_dataclass("Passes", [(n, section(p.settings)) for n, p in registered().items()])
