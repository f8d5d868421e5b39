"""Sets up one stage's training: its steps, its model, its engine."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from vlgraft.config.hardware import Hardware
from vlgraft.config.training import TrainSettings
from vlgraft.console import say
from vlgraft.data.packs import PackShape, PrefixTree
from vlgraft.data.rows import longest_input, read_rows
from vlgraft.data.steps import plan_dataset, validation_rows
from vlgraft.errors import UserError
from vlgraft.launch import num_ranks, rank
from vlgraft.model.batches import Batch, load_batches, summed_loss
from vlgraft.model.bundle import load_trained_parts, save_bundle
from vlgraft.model.features import Features, PixelStore, feature_store
from vlgraft.model.graft import Graft
from vlgraft.model.packed import PackedModel
from vlgraft.train.engine import adamw, engine_config, start_engine
from vlgraft.train.loop import StepResult, train
from vlgraft.train.optimizer_state import load_optimizer, save_optimizer
from vlgraft.train.ranks import join_ranks, least, summed
from vlgraft.train.scaler import LossScaler
from vlgraft.train.schedule import rate_factors
from vlgraft.train.sizing import bytes_yet_to_come, compiled_shape, tokens_that_fit

NUM_CALIBRATION_IMAGES = 128
NUM_SIZING_STEPS = 32
LONGEST_DENSE_PACK = 4096  # On a GPU, where masked attention is cheaper than a pass of its own.


class Training:
    """Trains whatever in the graft requires a gradient. The graft's tower is used up."""

    def __init__(
        self,
        graft: Graft,
        dataset: Dataset,
        settings: TrainSettings,
        hardware: Hardware,
        seed: int,
        feature_cache: Path,
    ) -> None:
        self._graft, self._dataset, self._seed = graft, dataset, seed
        self._settings, self._hardware = settings, hardware
        self.steps = plan_dataset(dataset, settings, seed)
        self._validation_rows = validation_rows(dataset, settings, seed)
        self._feature_cache = feature_cache
        self._scaler: LossScaler | None = None
        is_large = num_ranks() > 1 and graft.head.weight.requires_grad
        self._zero_stage = hardware.stage(is_large)
        self.config = engine_config(settings.max_grad_norm, hardware, self._zero_stage)

    def run(
        self, checkpoint: Path | None = None, num_done: int = 0, loss_scale: float | None = None
    ) -> Iterator[StepResult]:
        """Yields the steps that follow the `num_done` behind the checkpoint."""
        if checkpoint:
            load_trained_parts(self._graft, checkpoint)
        if num_done == len(self.steps):
            return
        self._shape = PackShape(0)
        with self._explaining_memory():
            self._start(loss_scale)
            if checkpoint:
                with closing(self._batches(self.steps[num_done:][:1])) as batches:
                    load_optimizer(self._engine, checkpoint, num_done, next(batches))
            factors = list(enumerate(rate_factors(self._settings.warmup, len(self.steps)), start=1))
            batches = self._batches(self.steps[num_done:])
            yield from train(self._engine, batches, factors[num_done:], self._seed, self._scaler)

    def save(self, folder: Path, with_optimizer: bool) -> float | None:
        """On every rank. Returns the loss scale, which `run` needs back."""
        save_bundle(self._graft, folder)
        if with_optimizer:
            save_optimizer(self._engine, folder)
        return self._scaler.scale if self._scaler else None

    def validation_loss(self) -> float | None:
        rows, size = self._validation_rows, self._settings.batch_size
        if not len(rows):
            return None
        self._engine.eval()
        batches = self._batches(np.split(rows, range(size, len(rows), size)))
        total, num_targets = summed_loss(self._engine, batches)
        self._engine.train()
        return summed(total)[0] / num_targets

    def _start(self, loss_scale: float | None) -> None:
        join_ranks()
        graft, hardware, encoder = self._graft, self._hardware, self._graft.encoder()
        self._store: Features
        if encoder and self._settings.vision_lr:
            encoder.unfreeze()
            graft.changed.add("tower")
            self._store = PixelStore(encoder)
        else:
            self._store = feature_store(encoder, self._feature_cache, hardware.feature_cache_gb)
            encoder = None
        if not graft.is_text_only and not graft.projector.is_calibrated:
            self._calibrate_projector()
        model = graft.packed(longest_input(self._dataset), encoder)
        self._shape = replace(self._choose_shape(model), lockstep=self._zero_stage >= 2)
        model.wrap_layers(self._shape.padded, hardware.gradient_checkpointing)
        if graft.precision == "fp16":
            self._scaler = LossScaler(model, loss_scale)
        self._engine: Any = start_engine(model, adamw(model, self._settings), self.config)
        self._engine.train()

    def _batches(self, steps: Sequence[np.ndarray]) -> Generator[Batch, None, None]:
        return load_batches(self._dataset, steps, self._shape, self._store, rank(), num_ranks())

    @torch.no_grad()
    def _calibrate_projector(self) -> None:
        """Standardises a new projector's input on the first images that training will see."""
        images, store = {}, self._store
        for step in self.steps:
            rows = read_rows(self._dataset, step)
            images.update({image.digest: image for row in rows for image in row.images})
            if len(images) >= NUM_CALIBRATION_IMAGES:
                break
        if not (sample := list(images.values())[:NUM_CALIBRATION_IMAGES]):
            say("No training row has an image, so this model will only be of use on text.")
            return
        features = store.stack(store.features(store.fetch(sample)), sample)
        if isinstance(store, PixelStore):
            features = torch.cat([store.encoder.run(x) for x in features.split(8)]).flatten(0, 1)
        self._graft.projector.calibrate(features)

    def _choose_shape(self, model: PackedModel) -> PackShape:
        hardware = self._hardware
        if not model.shares_packs:
            say("This language model cannot be packed exactly, so rows run one at a time.")
        if not (model.shares_packs and torch.cuda.is_available()):
            return model.dense_shape(hardware.pack_length)
        free_bytes, _ = torch.cuda.mem_get_info()
        free_bytes -= bytes_yet_to_come(model, self._zero_stage, bool(hardware.offload))
        fitting = least(tokens_that_fit(model, hardware.gradient_checkpointing, free_bytes))
        # ZeRO-3's hooks and 4-bit layers would break a compiled layer into pieces.
        if self._zero_stage == 3 or getattr(self._graft.language, "is_quantized", False):
            return model.dense_shape(hardware.pack_length or min(fitting, LONGEST_DENSE_PACK))
        sample = np.linspace(0, len(self.steps) - 1, NUM_SIZING_STEPS).astype(int)
        trees = (
            PrefixTree(read_rows(self._dataset, self.steps[index]), self._store.num_tokens)
            for index in set(sample)
        )
        sizes = [tree.num_tokens / num_ranks() for tree in trees]
        shape = compiled_shape(sizes, longest_input(self._dataset), hardware.pack_length or fitting)
        say(f"Compiling for packs of {shape.length} tokens. The first step will be slow.")
        return shape

    @contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise out_of_memory(self._shape.length) from None


def out_of_memory(pack_length: int = 0) -> UserError:
    smaller_model = (
        "hardware.zero_stage to 3 on several GPUs, hardware.offload, or model.load_in_4bit"
    )
    if not pack_length:
        return UserError(f"The model does not fit in memory. Set {smaller_model}.")
    return UserError(
        f"Packs of {pack_length} tokens do not fit in memory. Set hardware.pack_length lower, or "
        "hardware.gradient_checkpointing to true. Neither changes the result, so the run resumes. "
        f"If one row is too much, set {smaller_model}."
    )
