"""A sweep's Optuna study, which is on disk so that a killed sweep goes on where it stopped."""

import itertools
import json
import threading
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend
from optuna.trial import Trial, TrialState

from vlgraft.config.sweeps import Range, Search

TRIALS_BEFORE_PRUNING = 2
FIRST_PRUNABLE_VALIDATION = 2


class Study:
    def __init__(self, search: Search, folder: Path, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        folder.mkdir(parents=True, exist_ok=True)
        self._search, self._lock = search, threading.Lock()
        self._distributions = {key: _distribution(each) for key, each in search.space.items()}
        pruner: optuna.pruners.BasePruner = optuna.pruners.NopPruner()
        if search.prune:
            pruner = optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING, FIRST_PRUNABLE_VALIDATION)
        # A journal, as SQLite's locks fail on the shared file systems of clusters.
        backend = JournalFileBackend(str(folder / "study.log"))
        storage = optuna.storages.JournalStorage(backend)
        self.optuna = optuna.create_study(
            storage=storage, pruner=pruner, study_name="sweep", load_if_exists=True
        )
        for point in self._queue()[len(self.optuna.trials) :]:
            self.optuna.enqueue_trial({key: self._stored(key, each) for key, each in point.items()})
        self._seed = seed
        self._interrupted = self.optuna.get_trials(states=[TrialState.RUNNING])

    def next_trial(self) -> Trial | None:
        with self._lock:
            if self._interrupted:
                trial = Trial(self.optuna, self._interrupted.pop(0)._trial_id)
                if trial.params.keys() == self._distributions.keys():
                    return trial
                self.optuna.tell(trial, state=TrialState.FAIL)
            begun = sum(each.state != TrialState.WAITING for each in self.optuna.trials)
            if begun >= self._search.num_trials:
                return None
            self.optuna.sampler = self._sampler(begun)
            return self.optuna.ask(self._distributions)

    def changes(self, params: dict[str, Any]) -> dict[str, Any]:
        """The settings that a trial's parameters stand for."""
        changes = {}
        for key, options in self._search.space.items():
            value = params[key]
            if isinstance(options, list):
                value = next(each for each in options if self._stored(key, each) == value)
            changes[key] = value
        return changes

    def _queue(self) -> list[dict[str, Any]]:
        search = self._search
        axes: Any = search.space.values() if search.sampler == "grid" else [[]]
        grid = (dict(zip(search.space, each, strict=True)) for each in itertools.product(*axes))
        return [*search.start, *grid]

    def _sampler(self, number: int) -> optuna.samplers.BaseSampler:
        """Seeded for each trial, so that a restart neither repeats nor changes a draw."""
        seed = (self._seed * 100_003 + number) % 2**32
        random = optuna.samplers.RandomSampler(seed)
        if self._search.sampler == "sobol":
            options: dict[str, Any] = {"independent_sampler": random, "scramble": True}
            return optuna.samplers.QMCSampler(seed=self._seed, **options)
        if self._search.sampler == "tpe":
            # Its usual 10 random trials would be all of a small sweep.
            first = min(10, max(2, self._search.num_trials // 3))
            return optuna.samplers.TPESampler(seed=seed, n_startup_trials=first, constant_liar=True)
        return random

    def _stored(self, key: str, value: Any) -> Any:
        return _choice(value) if isinstance(self._search.space[key], list) else value


def _distribution(options: list[Any] | Range) -> BaseDistribution:
    if isinstance(options, list):
        return CategoricalDistribution(list(map(_choice, options)))
    if isinstance(options.low, int) and isinstance(options.high, int):
        return IntDistribution(options.low, options.high, log=options.log)
    return FloatDistribution(options.low, options.high, log=options.log)


def _choice(value: Any) -> Any:
    """Optuna stores only plain values."""
    return json.dumps(value) if isinstance(value, list | dict) else json.loads(json.dumps(value))
