"""Sends the outbox to MLflow. A server is spoken to on a thread, so that no stage waits for it."""

import json
import os
import shutil
import sqlite3
import threading
import time
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.utils.mlflow_tags import MLFLOW_DATASET_CONTEXT, MLFLOW_PARENT_RUN_ID

from vlgraft import paths
from vlgraft.console import say
from vlgraft.tracking.outbox import Journal, outbox_folder, tracking_uri, waiting_journals

SECONDS_BETWEEN_ROUNDS = 5  # A write takes tens of milliseconds, as long as a step on a GPU.
SECONDS_TO_FINISH = 15  # At the end of a stage, and a second more for each MB of files.
EVENTS_PER_REQUEST = 100
KEY_TAG, PARENT_TAG = "vlgraft.run_key", "vlgraft.parent_key"
PARENTS = ("pipeline", "sweep")


class Courier:
    def __init__(self, with_trials: bool = False) -> None:
        self._with_trials = with_trials
        self._client: Any = None
        self._run_ids: dict[str, str] = {}
        self._last_round, self._problem = 0.0, ""
        self._closing = threading.Event()
        self._thread = None
        if "MLFLOW_TRACKING_URI" in os.environ:
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()

    def nudge(self, at_once: bool = False) -> None:
        """The workspace's own store is written in place, as it cannot be slow to answer."""
        is_due = at_once or time.monotonic() - self._last_round > SECONDS_BETWEEN_ROUNDS
        if is_due and not self._thread:
            self._send_all()

    def close(self) -> None:
        if self._thread:
            self._closing.set()
            size = 0
            with suppress(OSError):  # The thread may be removing them.
                size = sum(path.stat().st_size for path in outbox_folder().rglob("*"))
            self._thread.join(SECONDS_TO_FINISH + size / 1e6)
        else:
            self._send_all()
        if waiting_journals(self._with_trials):
            say(
                f"MLflow {self._problem or 'is slow to answer'}. Nothing is lost: the rest waits "
                f"in {paths.MLFLOW_OUTBOX}/, for the next stage or `dvc repro` to send."
            )

    def _work(self) -> None:
        while not self._closing.is_set():
            self._send_all()
            self._closing.wait(SECONDS_BETWEEN_ROUNDS)
        self._send_all()

    def _send_all(self) -> None:
        self._problem = ""
        for journal in waiting_journals(self._with_trials):
            try:
                with FileLock(journal.folder.parents[1] / "lock"):
                    self._send(journal)
            except Exception as error:
                # Its text would quote the server's address, and so any password in that.
                self._problem = f"fails with {getattr(error, 'error_code', type(error).__name__)}"
                self._run_ids.pop(journal.key, None)
        self._last_round = time.monotonic()

    def _send(self, journal: Journal) -> None:
        if journal.key not in self._run_ids:
            self._run_ids[journal.key] = self._find_or_create(journal)
        client, run_id = self._client, self._run_ids[journal.key]
        for is_metrics, run in groupby(journal.unsent(), lambda each: "metrics" in each[0]):
            events, size = list(run), EVENTS_PER_REQUEST if is_metrics else 1
            for start in range(0, len(events), size):
                event, offset = (batch := events[start : start + size])[-1]
                if is_metrics:
                    client.log_batch(run_id, [x for each, _ in batch for x in _metrics(each)])
                elif "files" in event and (folder := journal.folder / event["files"]).exists():
                    client.log_artifacts(run_id, str(folder))
                    shutil.rmtree(folder)
                elif "params" in event:
                    self._open(run_id, journal.key, event)
                elif "links" in event:
                    self._describe(run_id, event)
                elif "status" in event:
                    client.set_terminated(run_id, event["status"], event["time"])
                journal.mark_sent(offset)
                if event.get("is_final") and not journal.unsent():
                    journal.remove()

    def _open(self, run_id: str, key: str, opening: dict[str, Any]) -> None:
        client, run = self._client, self._client.get_run(run_id)
        # A run that resumes keeps the values that it began with.
        new = [Param(*pair) for pair in opening["params"].items() if pair[0] not in run.data.params]
        tags, number = dict(opening["tags"]), run.info.experiment_id
        # A parent and its child may reach MLflow in either order.
        for parent in self._find(number, KEY_TAG, tags.get(PARENT_TAG)):
            tags[MLFLOW_PARENT_RUN_ID] = parent
        client.log_batch(run_id, params=new, tags=[RunTag(*pair) for pair in tags.items()])
        client.update_run(run_id, "RUNNING")
        if opening["stage"] in PARENTS:
            for child in self._find(number, PARENT_TAG, key):
                client.set_tag(child, MLFLOW_PARENT_RUN_ID, run_id)
            if opening["workspace"] == str(Path.cwd()):
                paths.LAST_RUN.parent.mkdir(parents=True, exist_ok=True)
                paths.LAST_RUN.write_text(json.dumps({"experiment_id": number, "run_id": run_id}))

    def _describe(self, run_id: str, event: dict[str, Any]) -> None:
        number, tags = self._client.get_run(run_id).info.experiment_id, dict(event["tags"])
        for name, key in event["links"].items():
            for found in self._find(number, KEY_TAG, key):
                tags[name] = found
        self._client.log_batch(run_id, tags=[RunTag(*pair) for pair in tags.items()])
        if event["datasets"]:
            self._client.log_inputs(run_id, [_dataset(**each) for each in event["datasets"]])

    def _find(self, experiment_id: str, tag: str, key: str | None) -> list[str]:
        runs = self._client.search_runs([experiment_id], f"tags.`{tag}` = '{key}'") if key else []
        return [run.info.run_id for run in runs]

    def _find_or_create(self, journal: Journal) -> str:
        """By a tag, so that neither a lost reply nor another machine makes a second run."""
        client = self._client = self._client or MlflowClient(tracking_uri())
        opening = journal.events()[0][0]
        experiment = client.get_experiment_by_name(opening["experiment"])
        if experiment and experiment.lifecycle_stage == "deleted":
            client.restore_experiment(experiment.experiment_id)  # Its name cannot be used anew.
        if not experiment:
            experiment = client.get_experiment(client.create_experiment(opening["experiment"]))
        number = experiment.experiment_id
        if "MLFLOW_TRACKING_URI" not in os.environ:
            _follow_moved_workspace(experiment.artifact_location, number)
        if found := self._find(number, KEY_TAG, journal.key):
            return found[0]
        tags = {"stage": opening["stage"], KEY_TAG: journal.key}
        return client.create_run(number, opening["time"], tags, opening["name"]).info.run_id


def _metrics(event: dict[str, Any]) -> list[Metric]:
    return [Metric(name, x, event["time"], event["step"]) for name, x in event["metrics"].items()]


def _dataset(source: str, digest: str, split: str) -> DatasetInput:
    kind = "s3" if source.startswith("s3://") else "local"
    name = source.rstrip("/").rpartition("/")[2][-100:]
    dataset = Dataset(name, digest[:16], kind, json.dumps({"uri": source}))
    return DatasetInput(dataset, [InputTag(MLFLOW_DATASET_CONTEXT, split)])


def _follow_moved_workspace(location: str, experiment_id: str) -> None:
    """MLflow stores absolute paths, so a moved or copied workspace would write into the old one."""
    suffix = f"/{paths.MLFLOW_FILES}/{experiment_id}"
    path = (paths.home() / paths.MLFLOW_STORE).resolve()  # A trial's is a link to its parent's.
    current = f"{path.parent}{suffix}"
    if location.startswith("/") and location.endswith(suffix) and location != current:
        with closing(sqlite3.connect(path)) as store, store:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                change = f"update {table} set {column} = replace({column}, ?, ?)"
                store.execute(
                    f"{change} where experiment_id = ?", (location, current, experiment_id)
                )
