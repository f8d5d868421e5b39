"""From the settings to a stage's training, and from that to the files that describe it."""

from pathlib import Path

import msgspec
import pyarrow.compute as pc
import torch
from datasets import Dataset

from vlgraft import paths
from vlgraft.config.pretrained import BaseModels
from vlgraft.config.schema import Settings
from vlgraft.config.training import TrainSettings
from vlgraft.console import say
from vlgraft.data.steps import plan_dataset
from vlgraft.errors import UserError
from vlgraft.reports import write_lines
from vlgraft.serving import serving_targets
from vlgraft.train.parts import graft_for_stage
from vlgraft.train.progress import Progress
from vlgraft.train.range_test import plot_range_test, range_test, suggested_rate
from vlgraft.train.session import Training
from vlgraft.train.sizing import out_of_memory

RANGE_TEST = "range_test.png"


def training_for_stage(
    stage: str,
    settings: Settings,
    models: BaseModels,
    start: Path | None,
    dataset: Dataset,
    progress: Progress,
) -> Training:
    """With `lr: auto` it runs the range test first, unless `progress` has its result."""

    def new_training(own: TrainSettings, done: Progress | None = None) -> Training:
        try:
            graft = graft_for_stage(stage, settings, models, start)
        except torch.OutOfMemoryError:
            raise out_of_memory() from None
        hardware, seed = settings.hardware, settings.seed
        return Training(graft, dataset, own, hardware, seed, paths.FEATURE_CACHE, done)

    own = settings.training(stage)
    if "soft_prompts" in settings.parts(stage) and settings.model.soft_prompts > 1:
        _check_personas(dataset, settings.finetune.prompt_loss.contrastive_weight)
    if stage == settings.training_stages[0]:
        targets = (f"\n  {name}: {answer}." for name, answer in serving_targets(models).items())
        say(f"Where the export will run{''.join(targets)}")
    _check_length(stage, own, len(plan_dataset(dataset, own, settings.seed)))
    if own.lr == "auto":
        progress.range_test = progress.range_test or range_test(new_training, own)
        own = own.model_copy(update={"lr": suggested_rate(progress.range_test)})
        say(f"The range test suggests a learning rate of {own.lr:g}.")
        if own.min_lr >= own.peak_lr:
            raise UserError(f"{stage}.min_lr is not below the suggested rate. Lower it.")
    return new_training(own, progress)


def write_details(training: Training, folder: Path) -> None:
    progress = training.progress
    validations = msgspec.to_builtins(list(progress.validations.values()))
    lines = ({"step": step} | x for step, x in zip(progress.validations, validations, strict=True))
    write_lines(folder / "validations.jsonl", lines)
    if progress.range_test and not (folder / RANGE_TEST).exists():
        plot_range_test(progress.range_test, folder / RANGE_TEST)
    if training.ledger and progress.steps:
        training.ledger.write_csv(folder / "row_weights.csv", training.dataset)


def _check_length(stage: str, own: TrainSettings, num_steps: int) -> None:
    """A method that the budget leaves no time to act would only seem to be in use."""
    every, patience = own.validation_interval(num_steps), own.validation.patience
    steps_before_it_acts = {
        "sophia.every_steps": own.sophia.every_steps * (own.optimizer == "sophia"),
        "plateau.patience": (own.plateau.patience + 2) * every * (own.schedule == "plateau"),
        "validation.patience": (patience + 1) * every if patience else 0,
    }
    for key, needed in steps_before_it_acts.items():
        if needed >= num_steps:
            raise UserError(
                f"{stage}.{key} could first act after step {needed}, and the budget has only "
                f"{num_steps} steps."
            )


def _check_personas(dataset: Dataset, contrastive_weight: float) -> None:
    if contrastive_weight and pc.count_distinct(dataset.data["persona"]).as_py() < 2:
        raise UserError(
            "The rows have no system messages that differ, so the contrastive term would pull "
            "them all to one soft prompt. Set finetune.prompt_loss.contrastive_weight to 0."
        )
