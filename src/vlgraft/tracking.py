"""Records a stage as an MLflow run."""

import functools
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from vlgraft import paths
from vlgraft.config.params import fields
from vlgraft.config.schema import Section, Settings

SECONDS_BETWEEN_WRITES = 5  # A write takes tens of milliseconds, as long as a step on a GPU.


class Run:
    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self._client, self._run_id = client, run_id
        self._pending: list[Metric] = []
        self._last_write = time.monotonic()

    def log_metrics(self, metrics: Mapping[str, float | None], step: int = 0) -> None:
        now = int(time.time() * 1000)
        known = {name: value for name, value in metrics.items() if value is not None}
        self._pending += [Metric(name, float(value), now, step) for name, value in known.items()]
        if time.monotonic() - self._last_write > SECONDS_BETWEEN_WRITES:
            self.flush()

    def log_file(self, path: Path) -> None:
        self._client.log_artifact(self._run_id, str(path))

    def log_folder(self, folder: Path, name: str) -> None:
        self._client.log_artifacts(self._run_id, str(folder), name)

    def flush(self) -> None:
        self._client.log_batch(self._run_id, metrics=self._pending)
        self._pending, self._last_write = [], time.monotonic()


@contextmanager
def tracked_run(stage: str, settings: Settings, name: str | None = None) -> Iterator[Run]:
    uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{paths.MLFLOW_STORE}"
    client = MlflowClient(uri)
    experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "vlgraft"
    experiment = client.get_experiment_by_name(experiment_name)
    if experiment and experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)  # Its name cannot be used anew.
    if experiment and "MLFLOW_TRACKING_URI" not in os.environ:
        _follow_moved_workspace(experiment.artifact_location, experiment.experiment_id)
    experiment_id = (
        experiment.experiment_id if experiment else client.create_experiment(experiment_name)
    )
    info = client.create_run(experiment_id, run_name=name or stage, tags={"stage": stage}).info
    run, status = Run(client, info.run_id), "FAILED"
    try:
        client.log_batch(info.run_id, params=_params(settings))
        # MLflow cuts long parameters short. This copy is whole.
        client.log_dict(info.run_id, settings.model_dump(), "settings.json")
        yield run
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        run.flush()
        client.set_terminated(info.run_id, status)


def _follow_moved_workspace(location: str, experiment_id: str) -> None:
    """MLflow stores absolute paths, so a moved or copied workspace would write into the old one."""
    suffix = f"/mlruns/{experiment_id}"
    current = f"{Path.cwd()}{suffix}"
    if location.startswith("/") and location.endswith(suffix) and location != current:
        with closing(sqlite3.connect(paths.MLFLOW_STORE)) as store, store:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                change = f"update {table} set {column} = replace({column}, ?, ?)"
                store.execute(
                    f"{change} where experiment_id = ?", (location, current, experiment_id)
                )


def _params(settings: Settings) -> list[Param]:
    values = {key: functools.reduce(getattr, key.split("."), settings) for key, _ in fields()}
    return [Param(key, str(each)) for key, each in values.items() if not isinstance(each, Section)]
