"""Encodes each distinct image once, and keeps the features on disk within a budget."""

import os
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from vlgraft.data.images import load_image, pixel_digest
from vlgraft.data.records import ImageFile
from vlgraft.data.storage.files import writing_whole
from vlgraft.errors import UserError
from vlgraft.launch import num_ranks
from vlgraft.model.vision import Encoder

# The second fills a GPU, and takes under 1 GB for the largest common encoder.
PATCHES_PER_BATCH = {"cpu": 2048, "cuda": 16_384}

# For each image digest: its features from the cache or, failing that, its pixels.
Fetched = dict[str, Tensor | np.ndarray]


class FeatureStore:
    """`fetch` does the reading and may run ahead on another thread. `features` does the rest."""

    def __init__(self, encoder: Encoder, cache_root: Path, budget_gb: float) -> None:
        self.encoder, self.num_tokens = encoder, encoder.num_tokens
        self._folder = cache_root / encoder.fingerprint()
        self._folder.mkdir(parents=True, exist_ok=True)
        # Ranks fill the cache side by side, so each may use a part of what is free.
        self._room = _make_room(self._folder, budget_gb * 1e9) / num_ranks()
        # Two pools, or a write would queue behind all the reading for the next step.
        self._readers, self._writers = (ThreadPoolExecutor(os.cpu_count()) for _ in range(2))

    def fetch(self, images: Iterable[ImageFile]) -> Fetched:
        distinct = {image.digest: image for image in images}
        return dict(zip(distinct, self._readers.map(self._fetch, distinct.values()), strict=True))

    def features(self, fetched: Fetched) -> dict[str, Tensor]:
        features, pixels = {}, {}
        for digest, item in fetched.items():
            # An earlier step may have encoded the image since it was fetched.
            known = item if isinstance(item, Tensor) else self._read(digest)
            if known is not None:
                features[digest] = known.to(self.encoder.device)
            elif isinstance(item, np.ndarray):
                pixels[digest] = item
        digests, num_patches = list(pixels), PATCHES_PER_BATCH[self.encoder.device.type]
        batch_size = max(1, num_patches // self.num_tokens)
        for start in range(0, len(digests), batch_size):
            batch = digests[start : start + batch_size]
            encoded = self.encoder.encode([pixels[digest] for digest in batch])
            features.update(zip(batch, encoded, strict=True))
            self._write(batch, encoded)
        return features

    def stack(self, features: dict[str, Tensor], images: Sequence[ImageFile]) -> Tensor:
        """[images * tokens, width]"""
        encoder = self.encoder
        none = torch.empty(0, encoder.shape[1], dtype=encoder.dtype, device=encoder.device)
        return torch.cat([none, *(features[image.digest] for image in images)])

    def _fetch(self, image: ImageFile) -> Tensor | np.ndarray:
        cached = self._read(image.digest)
        return _pixels(self.encoder, image) if cached is None else cached

    def _read(self, digest: str) -> Tensor | None:
        try:
            return safetensors.torch.load((self._folder / digest).read_bytes())["features"]
        except (FileNotFoundError, safetensors.SafetensorError):
            return None

    def _write(self, digests: list[str], encoded: Tensor) -> None:
        # A full cache keeps what it has. Every epoch reads each image once, so evicting one for
        # another would only add writes.
        fitting = encoded[: max(0, int(self._room // encoded[0].nbytes))].contiguous().cpu()
        self._room -= sum(self._writers.map(self._write_one, digests, fitting))

    def _write_one(self, digest: str, features: Tensor) -> int:
        with writing_whole(self._folder / digest) as file:
            return file.write(safetensors.torch.save({"features": features.clone()}))


class PixelStore:
    """For an encoder that trains, whose features are out of date after every step."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.num_tokens = encoder, encoder.num_tokens
        self._readers = ThreadPoolExecutor(os.cpu_count())

    def fetch(self, images: Iterable[ImageFile]) -> Fetched:
        distinct = {image.digest: image for image in images}
        pixels = self._readers.map(partial(_pixels, self.encoder), distinct.values())
        return dict(zip(distinct, pixels, strict=True))

    def features(self, fetched: Fetched) -> dict[str, Tensor]:
        return {x: self.encoder.normalise([np.asarray(each)])[0] for x, each in fetched.items()}

    def stack(self, features: dict[str, Tensor], images: Sequence[ImageFile]) -> Tensor:
        """[images, 3, size, size]. A blank stands in for none: every rank runs the encoder."""
        size = self.encoder.tower.config.image_size
        pixels = [features[image.digest] for image in images] or [torch.zeros(3, size, size)]
        return torch.stack(pixels).to(self.encoder.device, self.encoder.dtype)


class NoFeatures:
    """Stands in for the store of a text model, whose rows have no images."""

    num_tokens = 0

    def fetch(self, images: Iterable[ImageFile]) -> Fetched:
        return {}

    def features(self, fetched: Fetched) -> dict[str, Tensor]:
        return {}

    def stack(self, features: dict[str, Tensor], images: Sequence[ImageFile]) -> Tensor:
        return torch.empty(0)


Features = FeatureStore | PixelStore | NoFeatures


def feature_store(encoder: Encoder | None, cache_root: Path, budget_gb: float) -> Features:
    return FeatureStore(encoder, cache_root, budget_gb) if encoder else NoFeatures()


def _pixels(encoder: Encoder, image: ImageFile) -> np.ndarray:
    try:
        picture = load_image(image.path)
    except Exception:  # It decoded in `prepare`, so any failure means that it changed.
        picture = None
    if picture is None or pixel_digest(picture) != image.digest:
        raise UserError(f"{image.path} changed while the pipeline ran. Run it again.")
    return encoder.resize(picture)


def _make_room(own_folder: Path, budget: float) -> float:
    """Returns the bytes left to fill, once other encoders hold at most half of the budget."""
    sizes = {
        folder: sum(file.stat().st_size for file in os.scandir(folder))
        for folder in sorted(own_folder.parent.iterdir(), key=lambda each: each.stat().st_mtime)
    }
    own_size = sizes.pop(own_folder)
    for folder in list(sizes):
        if sum(sizes.values()) > budget / 2:
            shutil.rmtree(folder, ignore_errors=True)
            del sizes[folder]
    # Checkpoints and the export need the disk more than a cache does.
    return min(budget - own_size - sum(sizes.values()), shutil.disk_usage(own_folder).free / 2)
