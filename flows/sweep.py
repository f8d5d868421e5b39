"""A sweep as a Prefect flow, with one task for each trial."""

from collections.abc import Callable, Sequence
from pathlib import Path

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE

from flows.page import LivePage, publish_summary
from vlgraft.errors import UserError
from vlgraft.events import following
from vlgraft.plan import plan_run, taking_turns


@flow(name="vlgraft-sweep")
def sweep(experiment: str, overrides: Sequence[str] = ()) -> None:
    """Searches an experiment's space, or goes on with a search that was stopped.

    Args:
        experiment: A name from experiments.yaml that has a sweep.
        overrides: Settings for every trial, each like finetune.budget=50 steps.
    """
    # Optuna and MLflow take seconds to import, which `vlgraft serve` should not pay.
    from vlgraft.sweep.results import cells, conclude
    from vlgraft.sweep.sweep import Sweep
    from vlgraft.tracking.run import tracked_run

    with taking_turns(get_run_logger().info), following(Path(), LivePage()):
        plan = plan_run(experiment, overrides)
        if not plan.sweep:
            raise UserError(f"{experiment} has no sweep. Run it with the flow vlgraft.")
        search = Sweep(plan)
        with tracked_run("sweep", search.settings, search.name, search.key, parent="") as run:
            run.send()  # Its trials look for it.
            search.run(_as_task)
            ranking = conclude(search, run)
        publish_summary(cells(ranking))


def _as_task(name: str, run: Callable[[], None]) -> None:
    task(name="trial", task_run_name=name, cache_policy=NO_CACHE)(run)()
