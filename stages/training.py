"""What `pretrain` and `finetune` share: resume, run the loop, log its steps, save the bundle."""

from collections import deque
from contextlib import closing

import torch
from datasets import load_from_disk
from filelock import FileLock

from vlgraft import paths
from vlgraft.config.schema import Settings
from vlgraft.console import is_first_rank, progress
from vlgraft.lineage import run_name, starting_bundle
from vlgraft.model.bundle import save_bundle
from vlgraft.reports import write_curves, write_report
from vlgraft.snapshot import pinned_models
from vlgraft.tracking.run import tracked_run
from vlgraft.train.checkpoints import remove_finished
from vlgraft.train.parts import graft_for_stage
from vlgraft.train.ranks import explaining_lost_ranks, leave_ranks
from vlgraft.train.resumable import ResumableRun
from vlgraft.train.session import Training, out_of_memory
from vlgraft.train.statistics import run_metrics, step_metrics


def train_stage(stage: str, settings: Settings) -> None:
    with explaining_lost_ranks():
        if is_first_rank():
            # A trainer whose parent was killed may still be saving.
            with FileLock(paths.CHECKPOINTS / "lock"):
                _train(stage, settings)
        else:
            _train(stage, settings)
        leave_ranks()


def _train(stage: str, settings: Settings) -> None:
    own, output = getattr(settings, stage), paths.ARTIFACTS / stage
    if stage == "finetune" and is_first_rank():
        remove_finished(paths.CHECKPOINTS, "pretrain")
    name = run_name(stage, settings) if is_first_rank() else ""
    resumable = ResumableRun(paths.CHECKPOINTS, name, own.checkpoint)
    try:
        start = starting_bundle(stage, settings)
        graft = graft_for_stage(stage, settings, pinned_models(settings), start)
    except torch.OutOfMemoryError:
        raise out_of_memory() from None
    dataset = load_from_disk(paths.PREPARED / stage)
    training = Training(graft, dataset, own, settings.hardware, settings.seed, paths.FEATURE_CACHE)
    if not is_first_rank():
        deque(resumable.steps(training), maxlen=0)
        save_bundle(graft, output)
        return

    with tracked_run(stage, settings, key=resumable.key) as run:
        run.log_json(training.config, "deepspeed.json")
        history, label = resumable.history, stage.capitalize()
        for result in history:  # These may not have reached MLflow from the machine that ran them.
            run.log_metrics(step_metrics(result), result.step, result.ended_at)
        with (
            closing(resumable.steps(training)) as steps,
            progress(steps, label, "steps", len(training.steps), done=len(history)) as bar,
        ):
            for result in bar:
                run.log_metrics(step_metrics(result), result.step, result.ended_at)
                bar.set_postfix_str(f"loss {result.loss:.3f}", refresh=False)
        save_bundle(graft, output)
        write_curves(stage, [{"step": result.step} | step_metrics(result) for result in history])
        write_report(stage, run_metrics(history))
        run.log_folder(output, "bundle")
