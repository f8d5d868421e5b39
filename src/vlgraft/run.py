"""`vlgraft run`: the pipeline or a named experiment, as a Prefect flow."""

import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path

from vlgraft import paths
from vlgraft.config.experiments import experiment_params, read_experiments
from vlgraft.config.params import parse_overrides, parse_settings, read_params, with_values
from vlgraft.console import say
from vlgraft.reports import DEFER_SUMMARY_VARIABLE, show_summary


def list_experiments() -> None:
    read_params(paths.PARAMS)
    experiments = read_experiments(paths.EXPERIMENTS)
    width = max(map(len, experiments), default=0)
    lines = [f"{name:<{width}}  {each.about}".rstrip() for name, each in experiments.items()]
    say("\n".join(lines) or f"{paths.EXPERIMENTS} has no experiments.")


def run_pipeline(experiment: str | None, overrides: Sequence[str]) -> None:
    params, until, changes = read_params(paths.PARAMS), None, parse_overrides(overrides)
    if experiment:
        params, until = experiment_params(experiment, read_experiments(paths.EXPERIMENTS), params)
    params = with_values(params, changes)
    settings = parse_settings(params)
    profiled = (x for x in settings.training_stages if getattr(settings, x).profile_steps)
    until = next(profiled, until)  # It leaves no model for later stages.

    os.environ[DEFER_SUMMARY_VARIABLE] = "1"
    sys.path.insert(0, str(Path.cwd()))
    pipeline, folder = importlib.import_module("flows.pipeline").pipeline, Path()
    if experiment:
        from vlgraft.trials import create_trial, trial_name

        folder = create_trial(trial_name(experiment, changes), params)
        say(f"Running {experiment} in {folder}.")
    elif overrides:
        paths.PARAMS.write_text(params, encoding="utf-8")
        say(f"Wrote {', '.join(overrides)} to {paths.PARAMS}.")
    with chdir(folder):
        pipeline(until)
        if until in (None, "evaluate"):
            show_summary()
        else:
            say(f"Stopped after {until}. Its reports are in {paths.REPORTS.resolve()}.")
