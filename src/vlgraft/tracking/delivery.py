"""Sends the outbox to MLflow. A server is spoken to on a thread, so that no stage waits for it."""

import os
import shutil
import sqlite3
import threading
import time
from contextlib import closing, suppress
from itertools import groupby
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from vlgraft import paths
from vlgraft.console import say
from vlgraft.tracking.outbox import Journal, outbox_folder, tracking_uri, waiting_journals

SECONDS_BETWEEN_ROUNDS = 5  # A write takes tens of milliseconds, as long as a step on a GPU.
SECONDS_TO_FINISH = 15  # At the end of a stage, and a second more for each MB of files.
EVENTS_PER_REQUEST = 100
KEY_TAG = "vlgraft.run_key"


class Courier:
    def __init__(self) -> None:
        self._client: Any = None
        self._run_ids: dict[str, str] = {}
        self._last_round, self._problem = 0.0, ""
        self._closing = threading.Event()
        self._thread = None
        if "MLFLOW_TRACKING_URI" in os.environ:
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()

    def nudge(self) -> None:
        """The workspace's own store is written in place, as it cannot be slow to answer."""
        if not self._thread and time.monotonic() - self._last_round > SECONDS_BETWEEN_ROUNDS:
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
        if waiting_journals():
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
        for journal in waiting_journals():
            try:
                with FileLock(paths.MLFLOW_OUTBOX / "lock"):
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
                elif "params" in event:  # A run that resumes keeps the values that it began with.
                    known = client.get_run(run_id).data.params
                    new = [Param(*pair) for pair in event["params"].items() if pair[0] not in known]
                    client.log_batch(run_id, params=new)
                    client.update_run(run_id, "RUNNING")
                elif "status" in event:
                    client.set_terminated(run_id, event["status"], event["time"])
                journal.mark_sent(offset)
                if event.get("is_final") and not journal.unsent():
                    journal.remove()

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
        if found := client.search_runs([number], f"tags.`{KEY_TAG}` = '{journal.key}'"):
            return found[0].info.run_id
        tags = {"stage": opening["stage"], KEY_TAG: journal.key}
        tags |= {"trial": trial} if (trial := paths.trial_name()) else {}
        return client.create_run(number, opening["time"], tags, opening["name"]).info.run_id


def _metrics(event: dict[str, Any]) -> list[Metric]:
    return [Metric(name, x, event["time"], event["step"]) for name, x in event["metrics"].items()]


def _follow_moved_workspace(location: str, experiment_id: str) -> None:
    """MLflow stores absolute paths, so a moved or copied workspace would write into the old one."""
    suffix = f"/{paths.MLFLOW_FILES}/{experiment_id}"
    current = f"{paths.MLFLOW_STORE.resolve().parent}{suffix}"  # A trial's store is its parent's.
    if location.startswith("/") and location.endswith(suffix) and location != current:
        with closing(sqlite3.connect(paths.MLFLOW_STORE)) as store, store:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                change = f"update {table} set {column} = replace({column}, ?, ?)"
                store.execute(
                    f"{change} where experiment_id = ?", (location, current, experiment_id)
                )
