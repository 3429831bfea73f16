"""Keeps TensorFlow's own logs off the terminal. TF_CPP_MIN_LOG_LEVEL=0 brings them back."""

import importlib
import os
import sys

_LEVEL, _STDERR = "TF_CPP_MIN_LOG_LEVEL", 2


def wants_quiet() -> bool:
    """Has to be asked before TensorFlow is imported, since it sets the default."""
    return os.environ.setdefault(_LEVEL, "3") == "3"


def import_tensorflow() -> None:
    """On some CPUs, its libraries greet on standard error before they read the log level."""
    sys.stderr.flush()
    with open(os.dup(_STDERR), "wb") as original, open(os.devnull, "wb") as nowhere:
        if wants_quiet():
            os.dup2(nowhere.fileno(), _STDERR)
        try:
            importlib.import_module("tensorflow")
        finally:
            os.dup2(original.fileno(), _STDERR)
