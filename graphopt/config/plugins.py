"""Imports the user's own code: plugins, which register passes, and model factories."""

import functools
import re
import sys
import traceback
from collections.abc import Iterable
from importlib import import_module, metadata
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from textwrap import shorten
from types import ModuleType

from graphopt.errors import ConfigError

ENTRY_POINTS = "graphopt.passes"
_LIBRARIES = (sys.prefix, sys.base_prefix, "<", f"{Path(__file__).parents[1]}/")
# A frame of a stack that is quoted in a message, with its line of code.
_QUOTED_FRAME = re.compile(r'^ *File "(.+)", line (\d+).*(\n {5,}\S.*)*', re.MULTILINE)
_loaded: set[str] = set()


def load_plugins(sources: Iterable[object]) -> None:
    """Imports each installed plugin and each of these files or modules, once a process."""
    for source in [*_installed(), *map(str, sources)]:
        key = str(Path(source).expanduser().absolute()) if source.endswith(".py") else source
        if key in _loaded:
            continue
        try:
            import_source(source, "plugin")
        except ConfigError as error:
            raise ConfigError(f"plugin {source}: {error}") from error
        except (Exception, SystemExit) as error:
            raise ConfigError(f"plugin {source} {failure(error)}") from error
        _loaded.add(key)


@functools.cache
def _installed() -> list[str]:
    return sorted(point.module for point in metadata.entry_points(group=ENTRY_POINTS))


def import_source(source: str, role: str) -> ModuleType:
    """A module by its name, or a `.py` file, which is run anew each time."""
    file = Path(source).expanduser().absolute() if source.endswith(".py") else None
    if file and not file.is_file():
        raise ConfigError(f"there is no file {source}")
    # As `python file.py` and `python -m module` do, so that the code's own imports work.
    folder = str(file.parent if file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if file is None:
        return import_module(source)
    # AutoGraph needs the module in sys.modules, where its own name could hide another module.
    spec = spec_from_file_location(f"graphopt_{role}_{file.stem.replace('.', '_')}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def failure(error: BaseException) -> str:
    """Words such as "failed at mine.py:3: KeyError: 'x'", with the last line of the user's own.

    AutoGraph moves the line and the cause into the message, and Keras adds the call's arguments.
    """
    cause = re.sub(r"\x1b\[\d+m", "", str(error)).partition("Arguments received by")[0]
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    kind = f"{type(error).__name__}: "
    if quoted := list(_QUOTED_FRAME.finditer(cause)):
        frames += [(frame[1], int(frame[2])) for frame in quoted]
        cause = cause[quoted[-1].end() :].strip()
        kind = "" if re.match(r"\w+: ", cause) else kind
    own = [f" at {file}:{line}" for file, line in frames if not _is_library(file)]
    return f"failed{own[-1] if own else ''}: {kind}{shorten(cause, 400, placeholder='...')}"


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "__autograph_generated" in file
