"""Surrounds each rewrite: logs what it did, and keeps the job running if graphopt has a fault."""

import contextlib
import gc
import logging
from collections.abc import Iterator
from typing import Any

from graphopt import tf_private
from graphopt.api.settings import is_strict
from graphopt.config.optimizer import OptimizerConfig
from graphopt.errors import GraphOptError, PassError
from graphopt.pass_report import Report
from graphopt.passes.fuse_collectives.signature import ADVICE, MISMATCH

logger = logging.getLogger("graphopt")


class Attempt:
    fault: str | None = None  # why the block was left early


@contextlib.contextmanager
def attempt(subject: str, config: OptimizerConfig) -> Iterator[Attempt]:
    """A fault ends the block with a warning. The user's own mistakes are raised."""
    outcome, was_collecting = Attempt(), gc.isenabled()
    gc.disable()  # it would walk a large graph's objects many times and free nothing
    try:
        yield outcome
    except Exception as error:
        is_mistake = isinstance(error, GraphOptError) and not isinstance(error, PassError)
        if is_mistake or is_strict(config):
            raise
        cause = str(error) if isinstance(error, PassError) else f"{type(error).__name__}: {error}"
        outcome.fault = f"graphopt has a fault: {cause.partition('\n')[0]}"
        logger.warning("%s keeps its original form, because %s", subject, outcome.fault)
        logger.debug("the fault's traceback", exc_info=True)
    finally:
        if was_collecting:
            gc.enable()


def tell_peers_of_mismatch(error: Any) -> None:
    """Only the later of two mirrored workers learns that their collectives differ. The earlier one
    may wait, for as long as this process lives, to be asked for its data."""
    if ADVICE in error.message and "collective instance" in error.message.lower():
        error.add_note(MISMATCH)
        tf_private.abort_collectives_everywhere(MISMATCH)


def log(subject: str, report: Report) -> None:
    logger.info("%s: %s", subject, report.in_one_line())
