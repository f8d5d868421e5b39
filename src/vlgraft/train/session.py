"""One stage's training: its steps, its model on the engine, and what it saves."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from datasets import Dataset

from vlgraft.config.hardware import Hardware
from vlgraft.config.training import TrainSettings
from vlgraft.data.rows import longest_input
from vlgraft.data.steps import plan_dataset, validation_rows
from vlgraft.errors import Overflow
from vlgraft.launch import num_ranks, rank
from vlgraft.model.batches import Batch, Loader
from vlgraft.model.bundle import load_trained_parts, save_bundle
from vlgraft.model.fp8 import use_fp8
from vlgraft.model.graft import Graft
from vlgraft.model.parts import parts_of
from vlgraft.paths import RESUME
from vlgraft.train.engine import engine_config, start_engine
from vlgraft.train.images import calibrate_projector, image_store
from vlgraft.train.learner import Learner
from vlgraft.train.ledger import Ledger
from vlgraft.train.loop import train
from vlgraft.train.objectives import OBJECTIVES, Outcome
from vlgraft.train.optimizer_state import load_iterates, load_optimizer, save_optimizer
from vlgraft.train.optimizers import OPTIMIZERS, averaged_weights, weight_groups
from vlgraft.train.progress import Progress, StepResult, Validation
from vlgraft.train.ranks import join_ranks
from vlgraft.train.scaler import LossScaler
from vlgraft.train.schedule import Schedule
from vlgraft.train.sizing import choose_shape, out_of_memory
from vlgraft.train.validation import mean_loss, sample_answers


class Training:
    """Trains whatever in the graft requires a gradient. The graft's tower is used up."""

    learner: Learner
    loader: Loader
    startup_seconds = 0.0  # From the start of the process until it is ready for a step.
    calibration_seconds = 0.0  # Of those, to encode the first images, which steps then reuse.

    def __init__(
        self,
        graft: Graft,
        dataset: Dataset,
        settings: TrainSettings,
        hardware: Hardware,
        seed: int,
        feature_cache: Path,
        progress: Progress | None = None,
    ) -> None:
        self.graft, self.dataset, self.settings = graft, dataset, settings
        self._hardware, self._seed, self._feature_cache = hardware, seed, feature_cache
        self.steps = plan_dataset(dataset, settings, seed)
        self.schedule, self.progress = Schedule(settings, len(self.steps)), progress or Progress()
        self.ledger = Ledger(len(dataset)) if settings.objective != "uniform" else None
        self._held_back = validation_rows(dataset, settings, seed)
        self._optimizer = OPTIMIZERS[settings.optimizer]
        is_large = "language" in (settings.parts or ()) and settings.optimizer != "adafactor"
        self._zero_stage = hardware.stage(is_large and num_ranks() > 1)
        self.config = engine_config(settings.max_grad_norm, hardware, self._zero_stage)

    @property
    def is_finished(self) -> bool:
        is_spent = len(self.progress.steps) == len(self.steps)
        return is_spent or self.progress.has_stalled(self.settings.validation.patience)

    def run(self, checkpoint: Path | None = None) -> Iterator[StepResult]:
        """Yields the steps that follow those in `progress`, which the checkpoint must match."""
        progress, num_steps = self.progress, len(self.steps)
        if checkpoint and self.ledger:
            self.ledger.load(checkpoint / RESUME)
        if self.is_finished:
            return
        options, num_done = self.settings.validation, len(progress.steps)
        every = self.settings.validation_interval(num_steps)
        # Lazily, as a plateau's rate follows from the validations before it.
        rates = (
            (step, self.schedule.factor(step, progress.validation_losses.values()))
            for step in range(num_done + 1, num_steps + 1)
        )
        with self.started(checkpoint):
            if options.at_start and not num_done:
                progress.validations[0] = self._validate()
            for result in self.train(self.steps[num_done:], rates):
                progress.steps.append(result)
                if options.rows and (result.step % every == 0 or result.step == num_steps):
                    with self.final_weights():
                        progress.validations[result.step] = self._validate()
                yield result
                if self.is_finished:
                    return

    def train(
        self, steps: Sequence[np.ndarray], rates: Iterable[tuple[int, float]]
    ) -> Iterator[StepResult]:
        def objective(learner: Learner, batch: Batch) -> Outcome:
            return OBJECTIVES[self.settings.objective](learner, batch, self.settings, self.loader)

        after_step = list(self._optimizer.after_step(self.settings))
        after_step += [self.ledger.add] if self.ledger else []
        return train(self.learner, self.loader.batches(steps), rates, objective, after_step)

    def save(self, folder: Path) -> None:
        """On every rank: a bundle and, while steps remain, what resuming needs."""
        with self.final_weights():
            save_bundle(self.graft, folder)
        (folder / RESUME).mkdir(exist_ok=True)
        if not self.is_finished:
            save_optimizer(self.learner.engine, folder / RESUME, self._optimizer.ships_an_average)
        if self.ledger and rank() == 0:
            self.ledger.save(folder / RESUME)
        self.progress.loss_scale = self.learner.scaler.scale if self.learner.scaler else None

    def final_weights(self) -> AbstractContextManager[Any]:
        """Within this, the model has the weights that it would ship with."""
        is_average = self._optimizer.ships_an_average
        return averaged_weights(self.learner.engine) if is_average else nullcontext()

    @contextmanager
    def started(self, checkpoint: Path | None = None) -> Iterator[None]:
        """Puts the model on the engine, and says what to change if memory runs out."""
        try:
            self._start(checkpoint)
            self.startup_seconds = time.time() - psutil.Process().create_time()
            yield
        except torch.OutOfMemoryError:
            raise out_of_memory(self.loader.shape.length if "loader" in vars(self) else 0) from None

    def _start(self, checkpoint: Path | None) -> None:
        graft, settings, hardware = self.graft, self.settings, self._hardware
        join_ranks()
        if checkpoint:
            load_trained_parts(graft, checkpoint)
        trains_encoder = "encoder" in (settings.parts or ())
        store, encoder = image_store(graft, trains_encoder, self._feature_cache, hardware)
        before = time.perf_counter()
        calibrate_projector(graft, store, self.dataset, self.steps)
        self.calibration_seconds = time.perf_counter() - before
        prompt_length = graft.base_models.design.num_prompt_tokens
        model = graft.packed(longest_input(self.dataset) + prompt_length, encoder)
        if settings.fp8:
            use_fp8(model.decoder)
        shape = choose_shape(model, store, self.dataset, self.steps, hardware, self._zero_stage)
        self.loader = Loader(self.dataset, shape, store, rank(), num_ranks())
        if settings.dropout:
            model.add_dropout(settings.dropout)
        model.wrap_layers(shape.padded, hardware.gradient_checkpointing)
        if checkpoint:
            load_iterates(model, checkpoint / RESUME)
        scaler = LossScaler(model, self.progress.loss_scale) if graft.precision == "fp16" else None
        optimizer = self._optimizer.build(weight_groups(parts_of(graft), settings), settings)
        engine = start_engine(model, optimizer, self.config)
        engine.train()
        self.learner = Learner(engine, self._seed, scaler)
        if checkpoint:
            num_done = len(self.progress.steps)
            with closing(self.loader.batches(self.steps[num_done:][:1])) as batches:
                load_optimizer(engine, checkpoint / RESUME, num_done, next(batches))

    def _validate(self) -> Validation:
        engine, rows, count = self.learner.engine, self._held_back, self.settings.validation.samples
        shown = np.unique(rows[np.linspace(0, len(rows) - 1, count).astype(int)])
        if not math.isfinite(
            loss := mean_loss(engine, self.loader, rows, self.settings.batch_size)
        ):
            raise Overflow(f"Validation overflowed after step {self.learner.step}. Try a lower lr.")
        return Validation(loss, sample_answers(engine, self.loader, shown, self.graft.tokenizer))
