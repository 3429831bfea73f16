"""Logs from inside the user's job, to wherever that job's MLflow points."""

import sys
from collections.abc import Mapping

from graphopt.config.run import TrackingConfig
from graphopt.tracking.store import Store

_EXPERIMENT = "graphopt"
_TIMEOUT_S = 120


def log_in_job(metrics: Mapping[str, float], tags: Mapping[str, str]) -> str:
    """Gives the run's id. In the job's own run, names start with "graphopt/"."""
    mlflow = sys.modules.get("mlflow")  # a job that has not imported it has no run and no store
    if mlflow and (active := mlflow.active_run()):
        mlflow.log_metrics({f"graphopt/{key}": value for key, value in metrics.items()})
        mlflow.set_tags({f"graphopt/{key}": text for key, text in tags.items()})
        return str(active.info.run_id)
    uri = mlflow.get_tracking_uri() if mlflow and mlflow.is_tracking_uri_set() else None
    store = Store.open(TrackingConfig(True, uri, _EXPERIMENT), _TIMEOUT_S)
    run_id = store.start("compare", tags)
    store.log(run_id, metrics=metrics)
    store.end(run_id, "FINISHED")
    return run_id
