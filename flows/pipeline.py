"""The DVC graph as a Prefect flow, with one task for each stage."""

from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from vlgraft import workspace
from vlgraft.console import say


@task(cache_policy=NO_CACHE)  # DVC knows what is up to date.
def reproduce(stage: str) -> None:
    if not workspace.reproduce(stage):
        say("Up to date.")


@flow(name="vlgraft")
def pipeline(until: str | None = None) -> None:
    graph = workspace.stage_graph(until)
    states: dict[str, Any] = {}
    # One at a time, because DVC locks the workspace and training takes every device.
    for number, (stage, upstream) in enumerate(graph.items(), start=1):
        say(f"[{number}/{len(graph)}] {stage}")
        named = reproduce.with_options(name=stage, task_run_name=stage)
        states[stage] = named(
            stage, wait_for=[states[each] for each in upstream], return_state=True
        )
        states[stage].result()
