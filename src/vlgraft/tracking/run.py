"""A stage as an MLflow run."""

import functools
import json
import operator
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_ARTIFACTS

from vlgraft import paths
from vlgraft.config.params import fields
from vlgraft.config.schema import Settings
from vlgraft.config.section import Section
from vlgraft.console import say
from vlgraft.data.storage.files import link_or_copy
from vlgraft.errors import Stopped
from vlgraft.tracking.attempt import current_attempt
from vlgraft.tracking.delivery import PARENT_TAG, PARENTS, Courier
from vlgraft.tracking.outbox import Journal, milliseconds, outbox_folder
from vlgraft.tracking.system import SystemMetrics

LONGEST_PARAMETER = 6000  # MLflow's limit. `settings.json` has them whole.
LARGEST_FOLDER = 2 * 10**9
SECRET_NAME = re.compile("api_?key|token|secret|password", re.IGNORECASE)


class Run:
    def __init__(self, journal: Journal, courier: Courier) -> None:
        self._journal, self._courier, self._system = journal, courier, SystemMetrics()
        self.key, self.status = journal.key, "FINISHED"  # Unless an error ends it.
        self._last_step = max((event.get("step", 0) for event, _ in journal.events()), default=0)

    def log_metrics(
        self, metrics: Mapping[str, float | None], step: int = 0, at: float | None = None
    ) -> None:
        if known := {name: float(value) for name, value in metrics.items() if value is not None}:
            known |= self._system.sample() if step and time.time() - (at or 0) < 60 else {}
            self._journal.append({"metrics": known, "step": step, "time": milliseconds(at)})
            self._courier.nudge()

    def has_step(self, step: int) -> bool:
        """True if it was logged before a restart."""
        return step <= self._last_step

    def describe(
        self, tags: Mapping[str, str], links: Mapping[str, str], datasets: list[dict[str, Any]]
    ) -> None:
        """Each of the `links` is another run's key, and becomes a tag with that run's id."""
        self._journal.append({"tags": tags, "links": links, "datasets": datasets})

    def send(self) -> None:
        self._courier.nudge(at_once=True)

    def log_file(self, path: Path) -> None:
        with self._parcel() as parcel:
            shutil.copyfile(path, parcel / path.name)

    def log_json(self, content: Mapping[str, Any], name: str) -> None:
        with self._parcel() as parcel:
            (parcel / name).write_text(json.dumps(_redacted(content), indent=2))

    def log_table(self, rows: Sequence[Mapping[str, Any]], name: str) -> None:
        """As MLflow's own `log_table` stores it. That one would append rows that are sent twice."""
        columns = list(dict.fromkeys(key for row in rows for key in row))
        table = {"columns": columns, "data": [list(map(row.get, columns)) for row in rows]}
        with self._parcel() as parcel:
            (parcel / name).write_text(json.dumps(table))
        self.describe(
            {MLFLOW_LOGGED_ARTIFACTS: json.dumps([{"path": name, "type": "table"}])}, {}, []
        )

    def log_folder(self, folder: Path, name: str) -> None:
        if sum(path.stat().st_size for path in folder.rglob("*")) > LARGEST_FOLDER:
            say(f"{folder} is too large to copy to MLflow. `dvc push` stores it.")
            return
        with self._parcel() as parcel:
            shutil.copytree(folder, parcel / name, copy_function=link_or_copy)

    @contextmanager
    def _parcel(self) -> Iterator[Path]:
        """Files wait as copies, because a later run may replace them."""
        (parcel := self._journal.folder / uuid.uuid4().hex).mkdir()
        yield parcel
        self._journal.append({"files": parcel.name})


@contextmanager
def tracked_run(
    stage: str,
    settings: Settings,
    name: str | None = None,
    key: str | None = None,
    parent: str | None = None,
    started: float | None = None,
) -> Iterator[Run]:
    """With the `key` of an earlier call, it continues that run.

    `parent` is the key of the run to nest it in: by default the pipeline's, or none if empty.
    """
    journal = Journal(outbox_folder() / (key or uuid.uuid4().hex))
    experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "vlgraft"
    opening = {"experiment": experiment, "stage": stage, "name": name or stage}
    tags = {PARENT_TAG: current_attempt().key if parent is None else parent}
    tags |= {
        "trial": paths.trial_name() or "",
        "dvc_experiment": os.environ.get("DVC_EXP_NAME", ""),
    }
    details = {"tags": {tag: x for tag, x in tags.items() if x}, "workspace": str(Path.cwd())}
    journal.append(opening | details | {"params": _params(settings), "time": milliseconds(started)})
    if stage in PARENTS:
        paths.LAST_RUN.unlink(missing_ok=True)
    courier, status = Courier(), "FAILED"
    try:
        run = Run(journal, courier)
        run.log_json(settings.model_dump(), "settings.json")
        yield run
        status = run.status
    except (KeyboardInterrupt, Stopped):
        status = "KILLED"
        raise
    finally:
        with suppress(OSError):  # On a full disk, the stage's own error is the one to show.
            is_final = status == "FINISHED" or not key or stage == "pipeline"
            journal.close(status, is_final)
        courier.close()


def _params(settings: Settings) -> dict[str, str]:
    values = settings.model_dump()
    keys = (key for key, field in fields() if not isinstance(field.default, Section))
    plain = {key: functools.reduce(operator.getitem, key.split("."), values) for key in keys}
    return {key: str(_redacted(each))[:LONGEST_PARAMETER] for key, each in plain.items()}


def _redacted(value: Any) -> Any:
    """Raw DeepSpeed keys may hold a monitor's API key."""
    if not isinstance(value, Mapping):
        return value
    return {
        key: "(hidden)" if isinstance(each, str) and SECRET_NAME.search(key) else _redacted(each)
        for key, each in value.items()
    }
