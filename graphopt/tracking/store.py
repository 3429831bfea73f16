"""The MLflow store. Every call to it ends within a time limit, or raises OutputError."""

import json
import os
import re
import shlex
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from graphopt.cluster.health import in_background
from graphopt.config.run import TrackingConfig
from graphopt.config.schema import redact
from graphopt.errors import OutputError

if TYPE_CHECKING:
    from mlflow import MlflowClient


SQLITE = "sqlite:///"
DEFAULT_URI = f"{SQLITE}mlflow.db"
_MAX_VALUE = 6000  # characters of a parameter or tag that MLflow keeps
_SLOWEST_UPLOAD = 1e6  # bytes a second

# Read by MLflow, some of them as it is imported. The user's own values win.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # the default retries a dead server for minutes
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
}


@dataclass
class Store:
    """One experiment in one store. It is plain data, so a launcher can send it to its jobs."""

    uri: str = field(repr=False)
    timeout_s: float
    experiment_id: str = ""
    _hung: bool = False

    @classmethod
    def open(cls, config: TrackingConfig, timeout_s: float) -> Store:
        """Connects, and makes the experiment and a local store if they are new."""
        uri = config.uri or os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_URI
        if path := _sqlite_path(uri):
            uri = f"{SQLITE}{path}"  # absolute, for jobs that run in another folder
        store = cls(uri, timeout_s)
        store.experiment_id = store._call(lambda client: _experiment(client, config.experiment))
        return store

    def start(self, name: str, tags: Mapping[str, str]) -> str:
        """Starts a run and returns its id."""
        run = self._call(
            lambda client: client.create_run(self.experiment_id, None, _fit(tags), name[:250])
        )
        return str(run.info.run_id)

    def log(
        self,
        run_id: str,
        params: Mapping[str, str] | None = None,
        metrics: Mapping[str, float] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        def log(client: MlflowClient) -> None:
            from mlflow.entities import Metric, Param, RunTag

            now = int(time.time() * 1000)
            client.log_batch(
                run_id,
                params=[Param(*param) for param in _fit(params or {}).items()],
                metrics=[Metric(key, value, now, 0) for key, value in (metrics or {}).items()],
                tags=[RunTag(*tag) for tag in _fit(tags or {}).items()],
            )

        self._call(log)

    def upload(self, run_id: str, path: Path) -> None:
        """Sends a file, or a folder and all in it."""
        files = [file for file in (path, *path.rglob("*")) if file.is_file()]
        extra_s = sum(file.stat().st_size for file in files) / _SLOWEST_UPLOAD
        root = self._call(lambda client: str(client.get_run(run_id).info.artifact_uri))
        try:
            target = f"MLflow's artifact store {redact(root)}"
            self._call(lambda client: client.log_artifact(run_id, str(path)), extra_s, target)
        except OutputError as error:
            raise OutputError(f"{error}\n{self._artifact_hint(root, error.__cause__)}") from error

    def end(self, run_id: str, status: str) -> None:
        self._call(lambda client: client.set_terminated(run_id, status))

    def end_children(self, parent_id: str) -> None:
        """Marks as killed the children whose processes ended without closing them."""
        query = f"tags.mlflow.parentRunId = '{parent_id}' and attributes.status = 'RUNNING'"
        for run in self._call(lambda client: client.search_runs([self.experiment_id], query)):
            self.end(run.info.run_id, "KILLED")

    def save_view(self, parent_id: str, name: str, metrics: Sequence[str], ascending: bool) -> None:
        """Saves a view for the UI: a sweep's points and their `metrics`, sorted by the first."""
        columns = [f"metrics.`{metric}`" for metric in metrics]
        state = {
            "searchFilter": f"tags.mlflow.parentRunId = '{parent_id}'",
            "orderByKey": columns[0],
            "orderByAsc": ascending,
            "selectedColumns": columns,
        }
        view = {"name": name, "createdAt": int(time.time() * 1000), "state": json.dumps(state)}
        key, value = f"mlflow.sharedViewState.{parent_id}", json.dumps(view)
        self._call(lambda client: client.set_experiment_tag(self.experiment_id, key, value))

    def where(self, view: str | None = None) -> str:
        """How to see the experiment's runs, or the view that was saved for the sweep `view`."""
        # Without this query the UI opens on its pages for language models, which are empty.
        page = f"/#/experiments/{self.experiment_id}/runs?workflowType=machine_learning"
        if view:
            page += f"&viewStateShareKey={view}"
        if self._is_server:
            return re.sub(r"://[^/]*@", "://", self.uri).rstrip("/") + page
        command = "mlflow ui"
        if _sqlite_path(self.uri) != _sqlite_path(DEFAULT_URI):
            command += f" --backend-store-uri {shlex.quote(redact(self.uri))}"
        return f"run `{command}`, then open http://127.0.0.1:5000{page}"

    @property
    def _is_server(self) -> bool:
        return urlsplit(self.uri).scheme in ("http", "https")

    def _artifact_hint(self, root: str, error: BaseException | None) -> str:
        """An experiment keeps the artifact root that it was made with, wherever that is."""
        scheme = urlsplit(root).scheme
        another = "set tracking.experiment to a new name"
        if isinstance(error, ModuleNotFoundError):
            return f"Install the package that MLflow needs for {scheme}:// here, or {another}."
        if scheme == "mlflow-artifacts" and self._is_server:
            return "The server writes these files: see its log, and its --artifacts-destination."
        if scheme == "mlflow-artifacts":
            return (
                "The experiment was made through an MLflow server, which keeps its files. "
                f"Set tracking.uri to that server, or {another}."
            )
        if self._is_server:
            return (
                "The server leaves it to this machine to write there. Give it access, or start "
                f"the server with --serve-artifacts and no --default-artifact-root, and {another}."
            )
        return f"Give this machine access to it, or {another}."

    def _call[T](
        self, action: Callable[[MlflowClient], T], extra_s: float = 0, target: str | None = None
    ) -> T:
        """Runs `action` in a thread that can be given up on: database drivers have no timeout."""
        name = target or f"the MLflow store {redact(self.uri)}"
        silent = OutputError(f"{name} did not answer in {self.timeout_s:g} s (cluster.timeout_s)")
        if self._hung:  # waiting once is enough
            raise silent
        for key, value in _ENVIRONMENT.items():
            os.environ.setdefault(key, value)
        from mlflow import MlflowClient

        path = _sqlite_path(self.uri)

        def work() -> T:
            if path and not path.exists():
                _create_sqlite(path)
            return action(MlflowClient(self.uri))

        outcome = in_background(work)
        # A local file does not hang, but making it can outlast a short timeout.
        if not wait([outcome], None if path and not target else self.timeout_s + extra_s).done:
            self._hung = True
            raise silent
        if error := outcome.exception():
            raise OutputError(f"cannot use {name}: {redact(_root_cause(error))}") from error
        return outcome.result()


def _sqlite_path(uri: str) -> Path | None:
    if not uri.startswith(SQLITE) or "?" in uri or uri.endswith(":memory:"):
        return None
    return Path(uri.removeprefix(SQLITE)).expanduser().absolute()


def _create_sqlite(path: Path) -> None:
    """Builds the store aside: a migration that is interrupted, or run twice at once, ruins it."""
    from mlflow import MlflowClient

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f"{path.name}.") as folder:
        draft = Path(folder, path.name)
        MlflowClient(f"{SQLITE}{draft}").search_experiments()
        try:
            os.link(draft, path)  # unlike a rename, this never replaces another process's store
        except OSError:
            if not path.exists():  # the file system has no hard links
                draft.rename(path)


def _experiment(client: MlflowClient, name: str) -> str:
    from mlflow.exceptions import MlflowException

    if client.get_experiment_by_name(name) is None:
        try:
            # Or the UI guesses the kind, and asks the user to confirm it.
            kind = {"mlflow.experimentKind": "custom_model_development"}
            client.create_experiment(name, tags=kind)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # made by another process just now
                raise
    experiment = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage != "active":
        raise OutputError(f"experiment {name!r} is deleted; restore it or set tracking.experiment")
    return str(experiment.experiment_id)


def _fit(values: Mapping[str, str]) -> dict[str, str]:
    """`values` within MLflow's limits on names and lengths."""
    return {re.sub(r"[^\w .-]", "_", key)[:250]: text[:_MAX_VALUE] for key, text in values.items()}


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        error = cause
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error).strip() or type(error).__name__
