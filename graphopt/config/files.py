"""Finds and reads YAML files of settings."""

from pathlib import Path

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from graphopt.config.checks import local_path
from graphopt.config.schema import unknown
from graphopt.errors import ConfigError

# A wheel carries conf/ and experiments/ inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parents[1]
DATA_DIR = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF_DIR = DATA_DIR / "conf"


def read_yaml(path: Path) -> DictConfig:
    try:
        return parse_yaml(path.read_bytes(), path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def parse_yaml(data: bytes, path: object) -> DictConfig:
    try:
        settings = OmegaConf.create(data.decode("utf-8-sig"))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError(f"cannot read {path}: {str(error).splitlines()[0]}") from None
    except AssertionError:  # how OmegaConf refuses a file that holds one number
        settings = None
    if not isinstance(settings, DictConfig) or not settings:
        raise ConfigError(f"{path} holds no settings; it should have lines of 'key: value'")
    return settings


def experiment_files() -> dict[str, Path]:
    """The shipped experiments, and those in the current folder's `experiments/`, by name."""
    folders = [DATA_DIR / "experiments", Path("experiments")]
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def find_experiment(name: str) -> Path:
    """The file that `experiment=<name>` means: a named experiment, or a path."""
    local_path("experiment", name)
    files = experiment_files()
    if name in files:
        return files[name]
    if Path(name).suffix not in (".yaml", ".yml") and not Path(name).is_file():
        raise unknown("experiment", name, files)
    path = Path(name).expanduser()
    return path if path.exists() else files.get(name.removesuffix(".yaml"), path)
