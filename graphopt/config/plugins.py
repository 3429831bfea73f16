"""Imports the user's own code: plugins, which register passes, and model factories."""

import functools
import sys
import traceback
from collections.abc import Iterable
from importlib import import_module, metadata
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from graphopt.errors import ConfigError

ENTRY_POINTS = "graphopt.passes"
_LIBRARIES = (sys.prefix, sys.base_prefix, "<", str(Path(__file__).parents[1]))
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
    """Words such as "failed at mine.py:3: KeyError: 'x'", with the last line of the user's own."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    cause = str(error).strip().partition("\n")[0]
    return f"failed{where}: {type(error).__name__}: {cause}"
