"""One run's record: a folder of files, and an MLflow run that gets a copy of them."""

import getpass
import json
import platform
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from graphopt.config.export import config_yaml, parameters
from graphopt.config.run import RunConfig
from graphopt.config.schema import redact
from graphopt.errors import GraphOptError, OutputError
from graphopt.experiment import summary
from graphopt.experiment.explain import Explanation
from graphopt.experiment.result import RunResult
from graphopt.tracking import pages
from graphopt.tracking.store import Store

REPORT = "report.html"


class Record:
    """A failure to write is kept in `problems`, so that it never costs a result or hides an error.

    As a context manager it ends the MLflow run: as failed or killed, if an exception leaves it.
    """

    def __init__(
        self, folder: Path, store: Store | None, name: str, tags: Mapping[str, str]
    ) -> None:
        self.name = name
        self.folder = folder
        self.store = store
        self.run_id: str | None = None
        self.view: str | None = None  # the key of the UI's view of this run's children
        self.problems: list[str] = []
        self.files: list[Path] = []
        self._uploaded = 0
        if store:
            with self.noting_problems():
                self.run_id = store.start(name, {**_origin(), **tags})

    def __enter__(self) -> Record:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        status = "FINISHED"
        if isinstance(error, Exception):
            status = "FAILED"
            self.log(tags={"error": message(error)})
            self.describe(message(error))
        elif error:
            status = "KILLED"
        self.upload()
        self.tell_store(lambda store, run_id: store.end(run_id, status))

    def save_config(self, config: RunConfig) -> None:
        self.save("config.yaml", config_yaml(config))
        self.log(params=parameters(config), tags={"workload": config.workload.name})

    def save_result(
        self,
        result: RunResult,
        explanation: Explanation,
        config: RunConfig,
        sweep_page: str | None = None,
    ) -> None:
        """The smallest files go first, in case the disk is nearly full."""
        metrics, tags = result.metrics(), summary.tags(result)
        found = {"metrics": metrics, "tags": tags, **explanation.to_dict()}
        self.save("result.json", json.dumps(found, indent=2))
        self.save(REPORT, pages.run_page(explanation, self.name, parameters(config), sweep_page))
        passes = [asdict(done) for done in result.report.passes]
        self.save("passes.json", json.dumps(passes, indent=1))
        self.save(f"optimized{result.optimized_suffix}", result.optimized_graph)
        for side, measured in (("baseline", result.baseline), ("optimized", result.optimized)):
            if measured.trace:
                self.save(f"trace_{side}.json", measured.trace)
        self.log(metrics=metrics, tags=tags)
        self.describe(summary.verdict(result), *explanation.findings)

    def save(self, name: str, content: str | bytes) -> None:
        path = self.folder / name
        with self.noting_problems():
            write_file(path, content)
            self.files.append(path)

    def attach(self, folder: Path) -> None:
        """Adds a folder of another run's files, under its own name."""
        if folder.is_dir():
            self.files.append(folder)

    def upload(self) -> None:
        """Copies to MLflow the files that it does not have yet."""

        def send(store: Store, run_id: str) -> None:
            waiting, self._uploaded = self.files[self._uploaded :], len(self.files)
            for path in waiting:
                store.upload(run_id, path)

        self.tell_store(send)

    def log(self, **values: Mapping[str, Any]) -> None:
        """Takes `params`, `metrics` and `tags`."""
        self.tell_store(lambda store, run_id: store.log(run_id, **values))

    def describe(self, *paragraphs: str) -> None:
        """Sets the run's description in the UI, as a code block so that nothing in it is markup."""
        block = textwrap.indent("\n".join(textwrap.fill(each, 100) for each in paragraphs), "    ")
        self.log(tags={"mlflow.note.content": block})

    def save_view(self, metrics: Sequence[str], ascending: bool) -> None:
        def save(store: Store, run_id: str) -> None:
            store.save_view(run_id, self.name, metrics, ascending)
            self.view = run_id

        self.tell_store(save)

    def tell_store(self, action: Callable[[Store, str], None]) -> None:
        if self.store and self.run_id:
            with self.noting_problems():
                action(self.store, self.run_id)

    def raise_problems(self) -> None:
        if self.problems:
            raise OutputError(self.problems[0])

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        try:
            yield
        except OutputError as error:
            self.problems.append(str(error))


def write_file(path: Path, content: str | bytes) -> None:
    """Writes all of the file or none of it."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        draft.replace(path)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def message(error: BaseException) -> str:
    """A user's error speaks for itself; any other needs its type."""
    known = isinstance(error, GraphOptError)
    return redact(str(error) if known else f"{type(error).__name__}: {error}")


def _origin() -> dict[str, str]:
    tags = {"mlflow.source.name": "graphopt", "version.python": platform.python_version()}
    for package in ("graphopt", "tensorflow", "hydra-core", "mlflow"):
        with suppress(metadata.PackageNotFoundError):
            tags[f"version.{package}"] = metadata.version(package)
    with suppress(KeyError, OSError):  # a container's user may have no name
        tags["mlflow.user"] = getpass.getuser()
    return tags
