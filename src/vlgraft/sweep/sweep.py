"""Runs the trials of a sweep, as many at a time as there are devices for."""

import contextvars
import json
import shutil
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from optuna.trial import Trial, TrialState

from vlgraft import paths, workspace
from vlgraft.config.params import parse_settings, with_values
from vlgraft.console import say
from vlgraft.errors import UserError
from vlgraft.events import Event
from vlgraft.plan import Plan
from vlgraft.sweep.process import LOG, device_slots, run_trial
from vlgraft.sweep.study import Study
from vlgraft.sweep.worker import Order
from vlgraft.trials import WINNER, create_trial, trial_name

AFTER_PREPARING = ["pretrain", "finetune", "merge", "evaluate", "export"]
# Is handed each trial's name, and the function that runs it.
Wrapper = Callable[[str, Callable[[], None]], None]


class Sweep:
    def __init__(self, plan: Plan) -> None:
        assert plan.trial and plan.sweep
        self.name, self._params, self._search = plan.trial, plan.params, plan.sweep
        self.settings, self._until = parse_settings(plan.params), plan.until or "finetune"
        self.stage = "pretrain" if self._until == "pretrain" else "finetune"
        self._cancelled = threading.Event()
        self._check()
        # New data, code or settings make a new study, as old results would not compare.
        base = create_trial(f"{self.name}/base", plan.params)
        if error := run_trial(base, Order("snapshot"), {}):
            raise UserError(error)
        self._inputs, search = _inputs(base), self._search.model_dump_json(exclude={"trials"})
        digest = xxhash.xxh3_64(
            f"{search} {self._until} {self.settings.model_dump_json()}".encode()
        )
        for path in sorted((base / paths.SNAPSHOT).rglob("*.json")):
            digest.update(path.read_bytes())
        (paths.TRIALS / self.name / WINNER).unlink(missing_ok=True)
        self.folder = paths.TRIALS / self.name / digest.hexdigest()[:8]
        # Names its MLflow run. Another workspace may have the same study on the same server.
        self.key = xxhash.xxh3_128_hexdigest(bytes(self.folder.resolve()))
        self.study = Study(self._search, self.folder, self.settings.seed)

    def run(self, wrapper: Wrapper) -> None:
        faults: list[BaseException] = []

        def work(devices: Mapping[str, str]) -> None:
            try:
                while not (faults or self._cancelled.is_set()) and (
                    trial := self.study.next_trial()
                ):
                    name = trial_name(str(trial.number + 1), self.study.changes(trial.params))
                    wrapper(name, lambda: self._try(trial, name, devices))  # noqa: B023
            except BaseException as fault:
                faults.append(fault)

        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=[work, x], daemon=True)
            for x in device_slots(self.settings.hardware)
        ]
        try:
            for action in (threading.Thread.start, threading.Thread.join):
                for thread in threads:
                    action(thread)
        finally:  # Prefect may take minutes more to end, and trials must not go on meanwhile.
            self._cancelled.set()
        if faults:
            raise faults[0]

    def _try(self, trial: Trial, name: str, devices: Mapping[str, str]) -> None:
        changes, is_pruned = self.study.changes(trial.params), False
        label = f"Trial {trial.number + 1} of {self._search.num_trials}"
        say(f"{label}: {', '.join(f'{key}={json.dumps(x)}' for key, x in changes.items())}")
        params = with_values(self._params, changes)
        folder = create_trial(str(self.folder.relative_to(paths.TRIALS) / name), params)
        trial.set_user_attr("folder", str(folder))

        def should_stop(event: Event) -> bool:
            nonlocal is_pruned
            if event.get("stage") == self.stage and (losses := event.get("validation_losses")):
                _report(trial, losses)
                is_pruned = is_pruned or (event["done"] < event["total"] and trial.should_prune())
            return is_pruned

        error = run_trial(folder, self._order(), devices, should_stop, self._cancelled)
        if self._cancelled.is_set():  # The study keeps it as running, so it resumes.
            return
        if (error is None or is_pruned) and _inputs(folder) != self._inputs:
            raise UserError(
                "The data, the models or the code changed during the sweep, so its trials no "
                "longer compare. Run it again to start afresh."
            )
        if error is None:
            state, status, loss = TrialState.COMPLETE, "FINISHED", self._read_result(trial, folder)
            say(f"{label}: validation loss {loss:.4f}.")
        elif is_pruned:
            state, status, loss = TrialState.PRUNED, "KILLED", None
            shutil.rmtree(folder / paths.CHECKPOINTS, ignore_errors=True)
            say(f"{label}: pruned.")
        else:
            state, status, loss = TrialState.FAIL, "FAILED", None
            trial.set_user_attr("error", error)
            say(f"{label} failed, and the sweep goes on. {error} More is in {folder / LOG}.")
        with suppress(UserError):  # A trial with impossible settings has nothing to record.
            workspace.record(folder, self._until, status, self.key)
        self.study.optuna.tell(trial, loss, state)

    def _order(self) -> Order:
        sections = {key.partition(".")[0] for key in self._search.space}
        is_late = sections <= {"finetune", "evaluate", "hardware"} and self.stage == "finetune"
        forced = self.stage if "hardware" in sections else None
        return Order(self._until, AFTER_PREPARING[is_late:], forced)

    def _read_result(self, trial: Trial, folder: Path) -> float:
        """From the files, since a stage that DVC restores sends no events."""
        lines = (folder / paths.details(self.stage) / "validations.jsonl").read_text().splitlines()
        _report(trial, [each["loss"] for each in map(json.loads, lines) if each["step"]])
        report: dict[str, Any] = json.loads((folder / paths.report(self.stage)).read_text())
        trial.set_user_attr("report", report)
        own = getattr(parse_settings((folder / paths.PARAMS).read_text("utf-8")), self.stage)
        return report["best_val_loss" if own.validation.patience else "val_loss"]

    def _check(self) -> None:
        if self._until not in AFTER_PREPARING or self.stage not in self.settings.training_stages:
            raise UserError(f"A sweep that stops at {self._until} trains nothing to compare.")
        if not getattr(self.settings, self.stage).validation.rows:
            raise UserError(
                f"A sweep ranks by validation loss, never by the test split. Set "
                f"{self.stage}.validation.rows above 0, such as 200."
            )
        idle = set(AFTER_PREPARING[AFTER_PREPARING.index(self.stage) + 1 :])
        idle |= {"registry", *{"pretrain"} - {*self.settings.training_stages}}
        for key in self._search.space:
            if key.partition(".")[0] in idle and not key.startswith("finetune.lora"):
                raise UserError(f"{key} cannot affect the validation loss of {self.stage}.")


def _inputs(trial: Path) -> list[bytes]:
    """What the snapshot saw that no search can change."""
    snapshot = trial / paths.SNAPSHOT
    files = [trial / paths.SOURCES, *sorted(snapshot.glob("code/*"))]
    language = json.loads((snapshot / "models.json").read_text())["language"]["revision"]
    return [language.encode(), *(path.read_bytes() for path in files)]


def _report(trial: Trial, losses: list[float]) -> None:
    """By their order, since trials differ in steps. Optuna ignores those that it has."""
    for number, loss in enumerate(losses, start=1):
        trial.report(loss, number)
