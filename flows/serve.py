"""Registers the workspace's deployments with Prefect, and runs them as they come due."""

import json
import os
import socket
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import prefect
import xxhash
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.exceptions import InvalidNameError, ObjectNotFound
from prefect.schedules import Cron, Interval

from flows.pipeline import pipeline
from flows.sweep import sweep
from vlgraft import paths
from vlgraft.config.experiments import read_entries
from vlgraft.config.schedules import Scheduled
from vlgraft.console import say
from vlgraft.errors import UserError, first_line
from vlgraft.plan import plan_run
from vlgraft.servers import PREFECT_VARIABLE, mlflow_address, without_password

FROM_FILE = paths.SCHEDULES.name  # A tag.


def serve() -> None:
    # Other workspaces may use the same server, and have folders of the same name.
    place = xxhash.xxh32_hexdigest(f"{socket.gethostname()}:{Path.cwd()}".encode())[:4]
    name = "".join(x if x.isalnum() else "-" for x in f"{Path.cwd().name}-{place}")
    with prefect.get_client(sync_client=True) as client:
        if client.api_healthcheck():
            raise UserError(f"No Prefect server answers at {PREFECT_VARIABLE}.")
    deployments = [_on_demand(pipeline, name, name), _on_demand(sweep, f"{name}.sweep", name)]
    for label, entry in read_entries(paths.SCHEDULES, Scheduled).items():
        try:
            deployments.append(_scheduled(f"{name}-{label}", name, entry))
        except (UserError, ValueError, KeyError, InvalidNameError) as error:
            raise UserError(f"{paths.SCHEDULES}: {label}: {first_line(error)}") from None
    _remove_others(name, {each.name for each in deployments})
    address = without_password(os.environ[PREFECT_VARIABLE]).removesuffix("/api")
    say(f"Prefect  {address}\nMLflow   {mlflow_address()}")
    say(f"Serving {name}, with {len(deployments) - 2} from {paths.SCHEDULES}. Ctrl-C stops it.")
    # Pausing would outlast this process, and leave the schedules made in the UI switched off.
    prefect.serve(*deployments, pause_on_shutdown=False, print_starting_message=False)


def _on_demand(flow: Any, name: str, tag: str) -> Any:
    """Registering replaces a deployment whole, so what was set in the UI is carried over."""
    kept: dict[str, Any] = {}
    with prefect.get_client(sync_client=True) as client, suppress(ObjectNotFound):
        known = client.read_deployment_by_name(f"{flow.name}/{name}")
        fields = {"schedule", "active", "slug", "parameters"}
        schedules = [
            DeploymentScheduleCreate(**x.model_dump(include=fields)) for x in known.schedules
        ]
        kept = {"schedules": schedules, "parameters": known.parameters, "paused": known.paused}
    return flow.to_deployment(name, tags=[tag], **kept)


def _scheduled(name: str, tag: str, entry: Scheduled) -> Any:
    overrides = [f"{key}={json.dumps(value)}" for key, value in entry.changes.items()]
    flow: Any = sweep if plan_run(entry.experiment, overrides).sweep else pipeline
    if entry.cron:
        schedule = Cron(entry.cron, timezone=entry.timezone)
    else:
        schedule = Interval(timedelta(minutes=entry.interval_minutes or 0), timezone=entry.timezone)
    parameters = {"experiment": entry.experiment or "", "overrides": overrides}
    # Runs that come due during a long one should wait in Prefect, not each in a process.
    options = {"parameters": parameters, "tags": [tag, FROM_FILE], "concurrency_limit": 1}
    return flow.to_deployment(name, schedule=schedule, **options)


def _remove_others(tag: str, names: set[str]) -> None:
    """Those of entries that have left the file. Their past runs stay."""
    with prefect.get_client(sync_client=True) as client:
        ours = DeploymentFilter(tags=DeploymentFilterTags(all_=[tag, FROM_FILE]))
        for each in client.read_deployments(deployment_filter=ours):
            if each.name not in names:
                client.delete_deployment(each.id)
