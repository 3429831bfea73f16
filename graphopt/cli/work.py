"""What a single run and a sweep's points share: the runner, the store and Hydra's job folder."""

import atexit
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.hydra_config import HydraConfig

from graphopt.cli import terminal
from graphopt.cluster.local import start_launcher
from graphopt.cluster.quiet import import_tensorflow, wants_quiet
from graphopt.cluster.remote import leads
from graphopt.config.composer import hydra_errors
from graphopt.config.run import RunConfig
from graphopt.errors import OutputError
from graphopt.experiment.result import Progress, RunResult, UnwrittenOutput
from graphopt.tracking.record import Record
from graphopt.tracking.store import Store

if TYPE_CHECKING:
    from graphopt.experiment.runner import Runner


class _SharedRunner:
    """This process's one runner, so that a sweep's points share a cluster and a workload."""

    def __init__(self) -> None:
        self._runner: Runner | None = None
        self._stack = ExitStack()

    def get(self) -> Runner:
        if self._runner is None:
            import_tensorflow()
            from graphopt.experiment.runner import Runner

            self._runner = self._stack.enter_context(Runner())
            atexit.register(self.close)  # a launcher's worker has no other end
        return self._runner

    def close(self) -> None:
        self._runner = None
        self._stack.close()


_runner = _SharedRunner()


def open_store(config: RunConfig) -> Store | None:
    """Comes before the work, which is wasted if it cannot be recorded."""
    if not (config.tracking.enabled and leads(config.cluster)):
        return None
    with terminal.progress_bar() as progress:
        progress("open the MLflow store", 0, None)
        try:
            return Store.open(config.tracking, config.cluster.timeout_s)
        except OutputError as error:
            raise OutputError(
                f"{error}\nSet tracking.uri to another store, or tracking.enabled=false."
            ) from error


def measure(config: RunConfig, record: Record, progress: Progress, write: bool = True) -> RunResult:
    """Runs the experiment. An output that cannot be written becomes one of `record`'s problems."""
    _quieten_libraries()
    if config.mode == "benchmark" and (
        config.cluster.kind == "local" or config.cluster.is_mirrored
    ):
        start_launcher()  # it imports TensorFlow while this process does
    progress("import TensorFlow", 0, None)
    try:
        return _runner.get().run(config, progress, write)
    except UnwrittenOutput as error:
        record.problems.append(str(error))
        return error.result


def starting_folder() -> AbstractContextManager[None]:
    """`hydra.job.chdir=true` moves away from it, but the settings' paths are relative to it."""
    return chdir(HydraConfig.get().runtime.cwd)


def job_folder() -> Path:
    return shortest(Path(HydraConfig.get().runtime.output_dir))


def shortest(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


@contextmanager
def hydra_jobs() -> Iterator[None]:
    """Surrounds Hydra's running of jobs: shortens its errors, and stops the cluster after it."""
    _quieten_libraries()
    try:
        with hydra_errors():
            yield
    except OSError as error:  # Hydra makes each job's folder
        raise OutputError(f"cannot write {error.filename or 'results'}: {error.strerror}") from None
    finally:
        _runner.close()


def _quieten_libraries() -> None:
    if wants_quiet():
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        warnings.filterwarnings("ignore", module=r"(tensorflow|keras|tf_keras)\.")
        for name in ("tensorflow", "absl"):
            logging.getLogger(name).addFilter(_is_error)
    logging.getLogger("optuna.storages._in_memory").addFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
