"""Sets up one stage's training: its steps, its model, its engine."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset

from vlgraft.config.schema import Hardware, TrainSettings
from vlgraft.console import say
from vlgraft.data.packs import PackShape, PrefixTree
from vlgraft.data.rows import longest_input, read_rows
from vlgraft.data.steps import plan_dataset
from vlgraft.errors import UserError
from vlgraft.launch import num_ranks, rank
from vlgraft.model.batches import load_batches
from vlgraft.model.features import feature_store
from vlgraft.model.graft import Graft
from vlgraft.train.engine import adamw, start_engine
from vlgraft.train.loop import StepResult, train
from vlgraft.train.schedule import learning_rates
from vlgraft.train.sizing import compiled_shape, tokens_that_fit

NUM_CALIBRATION_IMAGES = 128
NUM_SIZING_STEPS = 32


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
        self._graft, self._dataset = graft, dataset
        self._settings, self._hardware = settings, hardware
        self.steps = plan_dataset(dataset, settings, seed)
        self._store = feature_store(graft.encoder(), feature_cache, hardware.feature_cache_gb)

    def _calibrate_projector(self) -> None:
        """Standardises a new projector's input on the first images that training will see."""
        images = {}
        for step in self.steps:
            rows = read_rows(self._dataset, step)
            images.update({image.digest: image for row in rows for image in row.images})
            if len(images) >= NUM_CALIBRATION_IMAGES:
                break
        if sample := list(images.values())[:NUM_CALIBRATION_IMAGES]:
            features = self._store.features(self._store.fetch(sample))
            self._graft.projector.calibrate(self._store.stack(features, sample))
        else:
            say("No training row has an image, so this model will only be of use on text.")

    def run(self) -> Iterator[StepResult]:
        """Sets everything up, and returns the loop."""
        if not self._graft.is_text_only and not self._graft.projector.is_calibrated:
            self._calibrate_projector()
        hardware = self._hardware
        model = self._graft.packed(longest_input(self._dataset))
        shape = model.dense_shape(hardware.pack_length)
        if not model.shares_packs:
            say("This language model cannot be packed exactly, so rows run one at a time.")
        elif torch.cuda.is_available():
            free_bytes, _ = torch.cuda.mem_get_info()
            fitting = tokens_that_fit(model, hardware.gradient_checkpointing, free_bytes)
            shape = self._compiled_shape(hardware.pack_length or fitting)
            say(f"Compiling for packs of {shape.length} tokens. The first step will be slow.")
        model.wrap_layers(compiled=shape.padded, checkpointed=hardware.gradient_checkpointing)

        engine = start_engine(model, adamw(model), self._settings.max_grad_norm)
        batches = load_batches(self._dataset, self.steps, shape, self._store, rank(), num_ranks())
        rates = learning_rates(self._settings, len(self.steps))
        return _explaining_memory(train(engine, batches, rates), shape)

    def _compiled_shape(self, limit: int) -> PackShape:
        sample = np.linspace(0, len(self.steps) - 1, NUM_SIZING_STEPS).astype(int)
        trees = (
            PrefixTree(read_rows(self._dataset, self.steps[index]), self._store.num_tokens)
            for index in set(sample)
        )
        sizes = [tree.num_tokens / num_ranks() for tree in trees]
        return compiled_shape(sizes, longest_input(self._dataset), limit)


def _explaining_memory(steps: Iterator[StepResult], shape: PackShape) -> Iterator[StepResult]:
    try:
        yield from steps
    except torch.OutOfMemoryError:
        raise UserError(
            f"Packs of {shape.length} tokens do not fit in memory. Set hardware.pack_length lower, "
            "or hardware.gradient_checkpointing to true. Neither changes the result."
        ) from None
