"""The DVC graph as a Prefect flow, with one task for each stage."""

import os
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed

from flows.page import LivePage, publish_summary
from vlgraft import paths, workspace
from vlgraft.console import say
from vlgraft.errors import SECONDS_BEFORE_RETRIES, Outage, UserError
from vlgraft.events import following
from vlgraft.plan import plan_run, taking_turns
from vlgraft.reports import DEFER_SUMMARY_VARIABLE, RECORD, read_report, show_summary
from vlgraft.trials import create_trial


def _is_outage(_: Any, __: Any, state: Any) -> bool:
    return isinstance(state.data, Outage)


@task(
    cache_policy=NO_CACHE,  # DVC knows what is up to date.
    retries=len(SECONDS_BEFORE_RETRIES),
    retry_delay_seconds=SECONDS_BEFORE_RETRIES,
    retry_condition_fn=_is_outage,
)
def reproduce(stage: str) -> Any:
    page = LivePage()
    try:
        with following(Path(), page):
            outcome = workspace.reproduce(stage)
    except UserError as error:
        if page.errors and page.errors[0]["is_outage"]:
            raise Outage(page.errors[0]["error"]) from None
        if not page.errors and workspace.was_killed(error):
            raise Outage(f"{stage} was killed.") from None
        raise
    if outcome != workspace.RAN:
        say(f"{outcome.capitalize()}.")
    return Completed(name="Completed" if outcome == workspace.RAN else "Cached", data=outcome)


@flow(name="vlgraft")
def pipeline(experiment: str = "", overrides: Sequence[str] = ()) -> None:
    """Trains and scores a model, running only the stages that have changed.

    Args:
        experiment: A name from experiments.yaml. Empty runs params.yaml.
        overrides: Settings for this run alone, each like finetune.lr=1e-4.
    """
    os.environ[DEFER_SUMMARY_VARIABLE] = "1"
    with taking_turns(get_run_logger().info):
        plan = plan_run(experiment, overrides)
        if plan.sweep:
            raise UserError(f"{experiment} is a sweep. Run it with the flow vlgraft-sweep.")
        folder = create_trial(plan.trial, plan.params) if plan.trial else Path()
        if plan.trial:
            say(f"Running in {folder}.")
        with chdir(folder):
            outcomes = _run_stages(plan.until)
            _sum_up(plan.until, outcomes)


def _run_stages(until: str | None) -> dict[str, str]:
    graph = workspace.stage_graph(until)
    states: dict[str, Any] = {}
    # One at a time, because DVC locks the workspace and training takes every device.
    for number, (stage, upstream) in enumerate(graph.items(), start=1):
        say(f"[{number}/{len(graph)}] {stage}")
        named = reproduce.with_options(name=stage, task_run_name=stage)
        waits = [states[each] for each in upstream]
        states[stage] = named(stage, wait_for=waits, return_state=True)
        states[stage].result()
    return {stage: state.result() for stage, state in states.items()}


def _sum_up(until: str | None, outcomes: dict[str, str]) -> None:
    tables: list[Any] = [[("Stage", "Outcome"), *outcomes.items()]]
    if until and until != RECORD and outcomes[until] != workspace.UP_TO_DATE:
        workspace.record(Path(), until)
    if "evaluate" in outcomes:
        scores = read_report("evaluate")
        tables.insert(0, [("Score", "Value"), *(x for x in scores.items() if x[1] is not None)])
        show_summary()
    else:
        say(f"Stopped after {until}. Its reports are in {paths.REPORTS.resolve()}.")
    publish_summary(*tables)
