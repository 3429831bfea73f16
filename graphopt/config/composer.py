"""Composes the command's config with Hydra, from `conf/`, experiments and command-line words."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import ChoiceSweep, Override, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, OmegaConfBaseException

from graphopt.config.files import CONF_DIR, find_experiment, read_yaml
from graphopt.config.measuring import TimingConfig, VerifyConfig
from graphopt.config.optimizer import plugins_in
from graphopt.config.overrides import how_to_quote, parse_override
from graphopt.config.plugins import load_plugins
from graphopt.config.registry import pass_defaults
from graphopt.config.schema import explain, short_errors, unknown
from graphopt.errors import ConfigError

CONFIG_NAME = "config"
GROUPS = ("workload", "cluster")
PLUGIN_EXTRAS = {
    "hydra/sweeper/optuna": "optuna",
    "hydra/launcher/joblib": "joblib",
    "hydra/launcher/submitit_local": "submitit",
    "hydra/launcher/submitit_slurm": "submitit",
}


class Composer:
    """Hydra, driven directly: `hydra.main` prints its own errors and hides the end of a sweep."""

    def __init__(self, words: Sequence[str], config_dir: str | None = None) -> None:
        version.setbase("1.3")
        load_plugins([])
        search_path = create_config_search_path(str(CONF_DIR))
        if config_dir is not None:
            if not Path(config_dir).is_dir():
                raise ConfigError(f"--config-dir: {config_dir} is not a folder")
            search_path.prepend("command-line", f"file://{Path(config_dir).resolve()}")
        self.hydra = Hydra("graphopt", ConfigLoaderImpl(search_path))
        self.words = [word for text in words if (word := _for_hydra(parse_override(text)))]
        # Untyped, so that a sweep's wrong value spoils one point and not the whole batch.
        defaults = {"verify": asdict(VerifyConfig()), "timing": asdict(TimingConfig())}
        ConfigStore.instance().store("other_defaults", pass_defaults() | defaults)

    def compose(self, words: Sequence[str] | None = None, sweep: bool = False) -> DictConfig:
        """The config, Hydra's own node included. With `sweep`, swept keys keep their defaults."""
        chosen = list(self.words if words is None else words)
        if not sweep:
            refuse_sweeps(chosen)
        mode = RunMode.MULTIRUN if sweep else RunMode.RUN
        with hydra_errors():
            try:
                composed = self.hydra.compose_config(CONFIG_NAME, chosen, mode)
            except OmegaConfBaseException:
                raise
            except (ValueError, AssertionError) as error:  # a wrong group choice or defaults list
                cause = str(error).partition("\n")[0] or "a defaults list is malformed"
                raise ConfigError(f"cannot compose {' '.join(chosen)}: {cause}") from None
        HydraConfig.instance().set_config(composed)  # for values such as ${hydra:runtime.cwd}
        return composed


def refuse_sweeps(words: Sequence[str]) -> None:
    for word in words:
        if (parsed := parse_override(word)).is_sweep_override():
            raise ConfigError(f"{word} is a sweep: add -m to run it. {how_to_quote(parsed)}")


def _for_hydra(word: Override) -> str | None:
    """Also loads the plugins that the word names, whose keys Hydra must know beforehand."""
    value = word.value()
    names = value.list if isinstance(value, ChoiceSweep) else [value]
    if word.key_or_group == "plugins":
        load_plugins(_text(item) for each in names if isinstance(each, list) for item in each)
    if word.key_or_group != "experiment" or word.is_delete():
        return word.input_line
    stored = [_store_experiment(_text(name)) for name in names if name is not None]
    return f"experiment={','.join(stored)}" if stored else None


def _text(value: object) -> str:
    return value.text if isinstance(value, QuotedString) else str(value)


def _store_experiment(name: str) -> str:
    """Makes a file, wherever it lies, an option of the `experiment` group."""
    option = re.sub(r"\W+", "_", re.sub(r"\.ya?ml$", "", name), flags=re.ASCII)
    option = option if option[:1].isalpha() else f"file_{option}"
    settings = read_yaml(find_experiment(name))
    _migrate(settings)
    load_plugins(plugins_in(settings))
    ConfigStore.instance().store(option, settings, group="experiment", package="_global_")
    return option


def _migrate(settings: DictConfig) -> None:
    """A config.yaml of 0.2.0, which has no `prepare`, spells out that release's default of two ps
    tasks. For a file, that would now ask for its variables to be dealt out."""
    with short_errors():
        keys = "workload.name", "cluster.ps", "prepare"
        if [OmegaConf.select(settings, key) for key in keys] == ["file", 2, None]:
            settings.cluster.ps = None


def _other_option(key: str | None) -> ConfigError | None:
    """The error for `workload.path=...` without `workload=file`, and the like."""
    group, _, name = (key or "").partition(".")
    files = sorted((CONF_DIR / group).glob("*.yaml")) if group in GROUPS else []
    owners = [f"{group}={path.stem}" for path in files if name in read_yaml(path)]
    return ConfigError(f"{key} needs {' or '.join(owners)}") if owners else None


@contextmanager
def hydra_errors() -> Iterator[None]:
    """Turns Hydra's errors into short ConfigErrors."""
    try:
        with short_errors():
            yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        extra = PLUGIN_EXTRAS.get(f"{group}/{option}")
        if extra:
            raise ConfigError(f"{group}={option} needs graphopt's '{extra}' extra") from None
        if error.options:
            raise unknown(group, option, error.options) from None
        raise ConfigError(str(error).partition("\n")[0]) from None
    except HydraException as error:
        cause = error.__cause__
        if isinstance(cause, ConfigAttributeError) and (hint := _other_option(cause.full_key)):
            raise hint from None
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            raise explain(cause) from None
        lines = [line.strip() for line in f"{error}\n{cause or ''}".splitlines() if line.strip()]
        raise ConfigError(": ".join(line.rstrip(".") for line in lines[:2])) from None
