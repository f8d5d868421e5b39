"""`vlgraft run` and `vlgraft serve`, which hand over to the workspace's own flows."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlgraft import paths
from vlgraft.config.experiments import Experiment, read_entries, resolve
from vlgraft.config.params import read_params
from vlgraft.console import say
from vlgraft.plan import plan_run, taking_turns
from vlgraft.servers import local_servers, use_running_servers


def list_experiments() -> None:
    params, experiments = read_params(paths.PARAMS), read_entries(paths.EXPERIMENTS, Experiment)
    width = max(map(len, experiments), default=0)
    for name, each in experiments.items():
        search = resolve(name, experiments, params).sweep
        size = f" ({search.num_trials} trials)" if search else ""
        say(f"{name:<{width}}  {each.about}{size}".rstrip())
    if not experiments:
        say(f"{paths.EXPERIMENTS} has no experiments.")


def run_pipeline(experiment: str | None, overrides: Sequence[str]) -> None:
    plan = plan_run(experiment, overrides)  # Bad settings should not wait for a server to start.
    if overrides and not experiment:
        with taking_turns():
            paths.PARAMS.write_text(plan_run(None, overrides).params, encoding="utf-8")
        say(f"Wrote {', '.join(overrides)} to {paths.PARAMS}.")
        overrides = []
    use_running_servers()
    name = "sweep" if plan.sweep else "pipeline"
    getattr(_flow_module(name), name)(experiment or "", list(overrides))


def serve_workspace() -> None:
    plan_run(None, [])
    with local_servers():
        _flow_module("serve").serve()


def _flow_module(name: str) -> Any:
    """Only now, as Prefect reads its address when it is imported."""
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(f"flows.{name}")
