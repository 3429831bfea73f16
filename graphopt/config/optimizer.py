"""What decides how a graph is rewritten. The defaults are in `conf/optimizer.yaml`."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, make_dataclass
from typing import Any, get_type_hints

from graphopt.config.cluster import WorkerConfig
from graphopt.config.registry import registered
from graphopt.config.schema import unknown
from graphopt.errors import ConfigError


class Section(dict[str, Any]):
    """Checked values, as attributes too. Plain data, so another process needs no plugin for it."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]


@dataclass
class OptimizerConfig:
    prepare: list[str]
    pipeline: list[str]
    passes: Any  # a Section of Sections, once checked against `passes_schema`
    cluster: WorkerConfig

    def __post_init__(self) -> None:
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
        try:
            return registered()[name].settings(**values)
        except ValueError as error:
            raise ConfigError(f"passes.{name}: {error}") from None

    def enabled(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.passes[name].enabled]

    def runs(self, name: str) -> bool:
        return name in self.enabled(self.pipeline)

    def to_dict(self) -> dict[str, Any]:
        plain = asdict(self)
        return plain | {"passes": {name: dict(each) for name, each in plain["passes"].items()}}


def passes_schema() -> type:
    """A dataclass with a section for each registered pass: `enabled`, and its own keys."""

    def section(settings: type) -> type:
        types = get_type_hints(settings)
        own = [(field.name, types[field.name]) for field in fields(settings)]
        return make_dataclass(settings.__name__, [("enabled", bool), *own])

    return make_dataclass("Passes", [(n, section(p.settings)) for n, p in registered().items()])
