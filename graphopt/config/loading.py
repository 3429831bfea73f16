"""Builds the passes' config for the library calls, without touching Hydra's global state."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from omegaconf import OmegaConf

from graphopt.config.passes import OptimizerConfig

# A wheel carries conf/ and experiments/ inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parents[1]
DATA_DIR = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF_DIR = DATA_DIR / "conf"


def load_optimizer_config(
    overrides: Sequence[str] = (), config: str | os.PathLike[str] | None = None
) -> OptimizerConfig:
    """The defaults, then the YAML file `config`, then `overrides`."""
    merged = OmegaConf.merge(
        OmegaConf.structured(OptimizerConfig),
        OmegaConf.load(CONF_DIR / "optimizer.yaml"),
        *([OmegaConf.load(Path(config))] if config else []),
        OmegaConf.from_dotlist(list(overrides)),
    )
    return cast(OptimizerConfig, OmegaConf.to_object(merged))
