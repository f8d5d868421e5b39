"""What `pretrain` and `finetune` share: resume, run the loop, log its steps, write the outputs."""

import time
from collections import deque
from collections.abc import Generator
from contextlib import closing, nullcontext

import msgspec
from datasets import load_from_disk
from filelock import FileLock

from vlgraft import paths
from vlgraft.config.schema import Settings
from vlgraft.console import is_first_rank, progress, say
from vlgraft.events import emit
from vlgraft.lineage import run_name, starting_bundle
from vlgraft.model.bundle import PROFILED
from vlgraft.reports import mark_skipped, write_curves, write_report
from vlgraft.snapshot import pinned_models
from vlgraft.tracking.record import RUN_KEY
from vlgraft.tracking.run import Run, tracked_run
from vlgraft.train.checkpoints import remove_finished
from vlgraft.train.profiling import NUM_UNRECORDED_STEPS, TABLE, profiled_steps
from vlgraft.train.progress import Progress, StepResult
from vlgraft.train.ranks import working_together
from vlgraft.train.resumable import ResumableRun
from vlgraft.train.session import Training
from vlgraft.train.stage import training_for_stage, write_details
from vlgraft.train.statistics import run_metrics, size_metrics, step_metrics

Steps = Generator[StepResult, None, None]
SECONDS_BETWEEN_NEWS = 10


def train_stage(stage: str, settings: Settings) -> None:
    # A trainer whose parent was killed may still be saving.
    lock = FileLock(paths.CHECKPOINTS / "lock") if is_first_rank() else nullcontext()
    with working_together(), lock:
        paths.details(stage).mkdir(parents=True, exist_ok=True)
        (_profile if getattr(settings, stage).profile_steps else _train)(stage, settings)


def _train(stage: str, settings: Settings) -> None:
    if stage == "finetune" and is_first_rank():
        remove_finished(paths.CHECKPOINTS, "pretrain")
    name = run_name(stage, settings) if is_first_rank() else ""
    resumable = ResumableRun(paths.CHECKPOINTS, name, getattr(settings, stage).checkpoint)
    training = _training(stage, settings, resumable.progress)
    steps = resumable.steps(training, paths.ARTIFACTS / stage)
    _follow(stage, settings, training, steps, len(training.steps), resumable.key)


def _profile(stage: str, settings: Settings) -> None:
    training = _training(stage, settings, Progress())
    num_steps = getattr(settings, stage).profile_steps
    mark_skipped(paths.ARTIFACTS / stage, PROFILED)
    steps = profiled_steps(training, num_steps, paths.details(stage))
    _follow(stage, settings, training, steps, NUM_UNRECORDED_STEPS + num_steps)
    say(f"Profiled, and trained no model. The slowest operations: {paths.details(stage) / TABLE}")


def _training(stage: str, settings: Settings, done: Progress) -> Training:
    dataset, start = load_from_disk(paths.PREPARED / stage), starting_bundle(stage, settings)
    return training_for_stage(stage, settings, pinned_models(settings), start, dataset, done)


def _follow(
    stage: str, settings: Settings, training: Training, steps: Steps, total: int, key: str = ""
) -> None:
    """Runs the steps. The first rank also shows and records them."""
    if not is_first_rank():
        deque(steps, maxlen=0)
        return
    done, details, news_due = training.progress, paths.details(stage), 0.0
    with tracked_run(stage, settings, key=key) as run:
        run.log_json(training.config, "deepspeed.json")
        run.log_metrics(sizes := size_metrics(training))
        write_details(training, details)
        run.log_folder(details, "details")  # A range test's plot should not wait for the end.
        for result in done.steps:  # These may not have reached MLflow from where they ran.
            _log_step(run, result, done)
        with (
            closing(steps),
            progress(steps, stage.capitalize(), "steps", total, done=len(done.steps)) as bar,
        ):
            for result in bar:
                _log_step(run, result, done)
                bar.set_postfix_str(f"loss {result.loss:.3f}", refresh=False)
                if time.monotonic() > news_due or result.step in (total, *done.validations):
                    news_due = time.monotonic() + SECONDS_BETWEEN_NEWS
                    news = {"done": result.step, "total": total, "loss": result.loss}
                    emit(
                        stage=stage, validation_losses=list(done.validation_losses.values()), **news
                    )
        curves = [
            {"step": x.step, "ended_at": x.ended_at} | step_metrics(x, done) for x in done.steps
        ]
        write_curves(stage, curves)
        write_report(stage, run_metrics(training) | sizes)
        write_details(training, details)
        run.log_folder(details, "details")
        if not training.settings.profile_steps:
            run.log_folder(paths.ARTIFACTS / stage, "bundle")
        (details / RUN_KEY).write_text(run.key)


def _log_step(run: Run, result: StepResult, done: Progress) -> None:
    if not run.has_step(result.step):
        if result.step == 1 and 0 in done.validations:
            run.log_metrics({"val_loss": done.validations[0].loss})
        for step in {0, 1} if result.step == 1 else {result.step}:
            if step in done.validations and (samples := done.validations[step].samples):
                run.log_json({"samples": msgspec.to_builtins(samples)}, f"samples-{step:07}.json")
        run.log_metrics(step_metrics(result, done), result.step, result.ended_at)
