"""Reads `key=value` words in Hydra's grammar."""

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from graphopt.errors import ConfigError


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def parse_override(word: str) -> Override:
    """Also takes, as text, values that Hydra would want quoted, such as `modèle (2).meta`."""
    key, equals, value = word.partition("=")
    spellings = [word]
    if equals and not set(value) & set("[]{},'\""):
        spellings.append(f"{key}={quoted(value)}")
    parser = OverridesParser.create()
    for spelling in spellings if key else ():
        try:
            return parser.parse_override(spelling)
        except HydraException:
            continue
    raise ConfigError(
        f"cannot read {word!r}: write key=value, with lists as [a,b] and other text in quotes"
    )
