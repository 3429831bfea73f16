"""What a sweep varies, and short names for runs from the words that set them apart."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig

from graphopt.config.composer import GROUPS, Composer, hydra_errors
from graphopt.config.loading import load_optimizer_config
from graphopt.config.overrides import parse_override
from graphopt.config.run import RunConfig, to_run_config
from graphopt.config.schema import redact
from graphopt.errors import ConfigError

MAX_POINTS = 10_000
_UNNAMED = ("output", "tracking.")  # keys that say nothing about a result
_TRIES = 50  # points searched for a valid one before a sweep is refused


@dataclass(frozen=True)
class Space:
    fixed: dict[str, str]  # the word that sets each key which all points share
    swept: dict[str, list[str]]  # each swept key's words; an interval has its two ends
    size: int

    @classmethod
    def of(cls, composer: Composer, composed: DictConfig) -> Space:
        sweeper = composed.hydra.sweeper
        with hydra_errors():
            words = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
        parsed = map(parse_override, [*words, *composed.hydra.overrides.task])
        last = {word.key_or_group: word for word in parsed}  # the command line beats a file
        swept = {
            key: _choices(word, composer) for key, word in last.items() if word.is_sweep_override()
        }
        for word in last.values():
            if word.is_interval_sweep() and "BasicSweeper" in sweeper._target_:
                raise ConfigError(f"{word.input_line} needs a search: add hydra/sweeper=optuna")
        fixed = {key: str(word.input_line) for key, word in last.items() if key not in swept}
        return cls(fixed, swept, sweeper.get("n_trials") or math.prod(map(len, swept.values())))

    def check(self, composer: Composer) -> RunConfig:
        """Returns a valid config from the sweep, for the settings that its points share.

        A wrong swept value spoils only its point, but a mistake common to all is raised now.
        """
        if self.size > MAX_POINTS:
            raise ConfigError(f"the sweep has more than {MAX_POINTS:,} points")
        # Hydra itself refuses a whole grid if it cannot compose one point. Say so before the work.
        for group in self.swept.keys() & set(GROUPS):
            for word in self.swept[group]:
                composer.compose([*self.fixed.values(), word])
        # The first and the last point differ in every swept key. If both fail with the same
        # words, the swept values are not the cause.
        ends = [[words[end] for words in self.swept.values()] for end in (0, -1)]
        errors: list[str] = []
        for point in [*ends, *itertools.islice(itertools.product(*self.swept.values()), _TRIES)]:
            try:
                return to_run_config(composer.compose([*self.fixed.values(), *point]))
            except ConfigError as error:
                errors.append(str(error))
                if len(errors) == 2 and errors[0] == errors[1]:
                    break
        raise ConfigError(errors[0])

    def varied(self, words: Iterable[str]) -> list[str]:
        """Those of a point's words that set it apart."""
        return [word for word in words if _key(word) not in self.fixed]


def _choices(word: Override, composer: Composer) -> list[str]:
    value = word.value()
    if isinstance(value, IntervalSweep):
        texts = [str(value.start), str(value.end)]
    else:
        word.config_loader = composer.hydra.config_loader  # for glob(*)
        try:
            texts = list(itertools.islice(word.sweep_string_iterator(), MAX_POINTS + 1))
        except ValueError as error:
            raise ConfigError(f"{word.input_line}: {error}") from None
    if not texts:
        raise ConfigError(f"{word.input_line} has no values to sweep")
    return [f"{word.get_key_element()}={text}" for text in texts]


def _key(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")


def readable(words: Iterable[str]) -> dict[str, str]:
    """Each word's key and its value, as people would read it."""
    values = {_key(word): redact(word.partition("=")[2].strip("'\"")) for word in words}
    # Hydra's sweepers spell these as Python does.
    values |= {key: text.lower() for key, text in values.items() if text in ("True", "False")}
    if "pipeline" in values:
        whole, chosen = load_optimizer_config().pipeline, values["pipeline"].strip("[]").split(",")
        for left_out in [None, *whole]:
            if chosen == [name for name in whole if name != left_out]:
                values["pipeline"] = f"without {left_out}" if left_out else "all passes"
    return values


def short_keys(keys: Collection[str]) -> list[str]:
    """The last part of each key, or as much more as it takes to tell what it is."""

    def shorten(key: str) -> str:
        parts = key.split(".")
        for count in range(2 if parts[-1] in ("enabled", "name") else 1, len(parts)):
            tail = ".".join(parts[-count:])
            if not any(other != key and f".{other}".endswith(f".{tail}") for other in keys):
                return tail
        return key

    return [shorten(key) for key in keys]


def point_name(values: Mapping[str, str]) -> str:
    pairs = zip(short_keys(values), values.values(), strict=True)
    return " ".join(f"{key}={value}" for key, value in pairs)


def run_name(config: RunConfig, words: Iterable[str]) -> str:
    """The workload, and the first few things that were changed."""
    values = readable(words).items()
    shown = [(k, v) for k, v in values if k != "workload" and not k.startswith(_UNNAMED)]
    return f"{config.workload.name} {point_name(dict(shown[:3]))}".strip()
