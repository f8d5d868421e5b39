"""From an experiment's name and some overrides to what should run, and where."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from filelock import FileLock, Timeout

from vlgraft import paths
from vlgraft.config.experiments import Experiment, Resolved, read_entries, resolve
from vlgraft.config.params import parse_overrides, parse_settings, read_params, with_values
from vlgraft.config.sweeps import Search
from vlgraft.console import say
from vlgraft.reports import RECORD
from vlgraft.trials import trial_name

UNNAMED = "params"  # Stands for the experiment in the name of a trial that only has overrides.


class Plan(NamedTuple):
    trial: str | None  # None runs the workspace itself.
    params: str
    until: str | None
    sweep: Search | None


def plan_run(experiment: str | None, overrides: Sequence[str]) -> Plan:
    resolved = Resolved(read_params(paths.PARAMS))
    changes = parse_overrides([each.strip() for each in overrides if each.strip()])  # From a form.
    if experiment:
        resolved = resolve(experiment, read_entries(paths.EXPERIMENTS, Experiment), resolved.params)
    if resolved.sweep:
        resolved.sweep.check_unsearched(changes)
    params = with_values(resolved.params, changes)
    settings = parse_settings(params)
    # A stage that profiles leaves no model for later ones.
    profiled = (x for x in settings.training_stages if getattr(settings, x).profile_steps)
    name = trial_name(experiment or UNNAMED, changes) if experiment or changes else None
    until = next(profiled, resolved.until)
    is_whole = until in ("evaluate", "export") and not resolved.sweep
    return Plan(name, params, RECORD if is_whole else until, resolved.sweep)


@contextmanager
def taking_turns(log: Callable[[str], None] = lambda _: None) -> Iterator[None]:
    """One run at a time in a workspace, as training takes every device. A kill frees the lock."""
    lock = FileLock(paths.RUN_LOCK.absolute())
    try:
        lock.acquire(blocking=False)
    except Timeout:
        for tell in (say, log):
            tell("Waiting for another run in this workspace to end.")
        lock.acquire(poll_interval=0.5)
    try:
        yield
    finally:
        lock.release()
