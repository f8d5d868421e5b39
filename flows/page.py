"""What a run's page in Prefect shows. A server that is away must never stop the run."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prefect import get_run_logger
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)

from vlgraft import paths
from vlgraft.events import Event
from vlgraft.servers import mlflow_address


class LivePage:
    """Turns a stage's events into log lines and a progress bar."""

    def __init__(self) -> None:
        self.errors: list[Event] = []
        self._logger = get_run_logger()
        self._bar: Any = None

    def __call__(self, event: Event) -> None:
        if "message" in event:
            self._logger.info("%s", event["message"])
        elif "error" in event:
            self.errors.append(event)
            self._logger.error("%s", event["error"])
        elif "total" in event:
            text = "Step {done} of {total}, loss {loss:.3f}".format(**event)
            self._logger.info(text)
            with suppress(Exception):
                self._bar = self._bar or create_progress_artifact(0, description="Training")
                update_progress_artifact(self._bar, 100 * event["done"] / event["total"], text)


def publish_summary(*tables: Sequence[Sequence[Any]]) -> None:
    """Each table's first row is its header. A link to the last MLflow run follows them."""
    parts = []
    for header, *rows in tables:
        lines = [" | ".join(map(_as_text, row)) for row in (header, *rows)]
        lines.insert(1, " | ".join(["---"] * len(header)))
        parts.append("\n".join(f"| {line} |" for line in lines))
    if paths.LAST_RUN.exists():
        run, address = json.loads(paths.LAST_RUN.read_text()), mlflow_address()
        link = (
            "{}/#/experiments/{experiment_id}/runs/{run_id}?workflowType=machine_learning".format(
                address, **run
            )
        )
        parts.append(f"[Open in MLflow]({link})" if address else f"MLflow run {run['run_id']}")
    with suppress(Exception):
        create_markdown_artifact("\n\n".join(parts), key="summary", description="Summary")


def _as_text(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return re.sub(r"[^\w .,-]|_", lambda match: f"&#{ord(match[0])};", text)
