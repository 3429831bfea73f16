"""Reads `key=value` words in Hydra's grammar."""

import os
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from graphopt.errors import ConfigError


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def parse_override(word: str) -> Override:
    """Also takes, as text, values that Hydra would want quoted, such as `modèle (2).meta`.

    A comma makes a sweep, except in the path of a file that exists.
    """
    key, equals, value = word.partition("=")
    spellings = [word]
    if equals and not set(value) & set("[]{},'\""):
        spellings.append(f"{key}={quoted(value)}")
    elif "," in value and os.path.exists(_file_in(value)):
        spellings = [f"{key}={quoted(value)}"]
    parser = OverridesParser.create()
    for spelling in spellings if key else ():
        try:
            return parser.parse_override(spelling)
        except HydraException:
            continue
    raise ConfigError(
        f"cannot read {word!r}: write key=value, with lists as [a,b] and other text in quotes"
    )


def _file_in(value: str) -> str:
    """Without a factory's function."""
    return os.path.expanduser(re.sub(r"(?<=\.py):\w+$", "", value))


def how_to_quote(sweep: Override) -> str:
    """For a word that may have been meant as one value."""
    key, _, value = str(sweep.input_line).partition("=")
    return f'For a list, write {key}=[{value}]; for text with a comma, "{key}={quoted(value)}"'
