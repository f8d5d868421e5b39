"""Gets the image side of a graft ready to train."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset

from vlgraft.config.hardware import Hardware
from vlgraft.data.records import ImageFile
from vlgraft.data.rows import read_rows
from vlgraft.model.features import Features, PixelStore, feature_store
from vlgraft.model.graft import Graft
from vlgraft.model.vision import Encoder

NUM_CALIBRATION_IMAGES = 128


def image_store(
    graft: Graft, trains_encoder: bool, cache: Path, hardware: Hardware
) -> tuple[Features, Encoder | None]:
    """Where batches get their images, and the encoder if the model must run that itself."""
    encoder = graft.encoder()
    if not (encoder and trains_encoder):
        return feature_store(encoder, cache, hardware.feature_cache_gb), None
    encoder.unfreeze()
    graft.changed.update(each for each in encoder.tower.parameters() if each.requires_grad)
    return PixelStore(encoder), encoder


@torch.no_grad()
def calibrate_projector(
    graft: Graft, store: Features, dataset: Dataset, steps: Sequence[np.ndarray]
) -> None:
    """Standardises a new projector's input on the first images that training will see."""
    if graft.is_text_only or graft.projector.is_calibrated:
        return
    images: dict[str, ImageFile] = {}
    for step in steps:
        images |= {image.digest: image for row in read_rows(dataset, step) for image in row.images}
        if len(images) >= NUM_CALIBRATION_IMAGES:
            break
    if sample := list(images.values())[:NUM_CALIBRATION_IMAGES]:
        features = store.stack(store.features(store.fetch(sample)), sample)
        if isinstance(store, PixelStore):
            features = torch.cat([store.encoder.run(x) for x in features.split(8)]).flatten(0, 1)
        graft.projector.calibrate(features)
