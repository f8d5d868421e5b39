"""A source, read: its catalog of records, and the images that they name."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from vlgraft.config.data import SourceSettings
from vlgraft.data.catalog import SUBJECT, Catalog
from vlgraft.data.digests import UNREADABLE, combined_digest
from vlgraft.data.records import ImageFile, Record, Rejection

MOST_PASSAGES_KEPT_TOGETHER = 16  # About 32,000 tokens.

Selection = tuple[
    int, dict[int, list[ImageFile]]
]  # A chunk, and the images of some of its records.


@dataclass(frozen=True)
class Source:
    settings: SourceSettings
    catalog: Catalog
    images: list[ImageFile]  # For each of the catalog's. A bad one's digest is the reason.

    @property
    def name(self) -> str:
        return self.settings.source

    @property
    def digest(self) -> str:
        """Changes with the rows and with any image that they name."""
        return combined_digest([self.catalog.digest, *(x for image in self.images for x in image)])

    @cached_property
    def subjects(self) -> tuple[np.ndarray, np.ndarray]:
        """What each usable record is about, as the record's number and a digest, in order.

        That is each of its images or, if it has none, its questions or its document.
        """
        catalog = self.catalog
        owners = np.repeat(np.arange(len(catalog.rows)), catalog.image_counts)
        digests = np.array([image.digest[:32].encode() for image in self.images], SUBJECT)
        digests = digests[catalog.image_numbers]
        usable = self.catalog.in_sample & ((catalog.subjects != b"") | (catalog.image_counts > 0))
        usable[owners[np.char.startswith(digests, UNREADABLE.encode())]] = False

        # A document's passages share a subject, unless it is too long, or the only one.
        first, end = (np.searchsorted(catalog.rows, catalog.rows, x) for x in ("left", "right"))
        is_whole = end - first <= min(MOST_PASSAGES_KEPT_TOGETHER, len(catalog.rows) - 1)
        texts = np.where(is_whole, catalog.subjects[first], catalog.subjects)
        without_images = np.flatnonzero(catalog.image_counts == 0)
        owners = np.concatenate([owners, without_images])
        digests = np.concatenate([digests, texts[without_images]])
        order = np.argsort(owners, kind="stable")
        order = order[usable[owners[order]]]
        return owners[order], digests[order]

    @cached_property
    def num_rows(self) -> int:
        return len(np.unique(self.catalog.rows[self.catalog.in_sample]))

    def image_subjects(self) -> np.ndarray:
        owners, digests = self.subjects
        return digests[self.catalog.image_counts[owners] > 0]

    def is_about(self, subjects: np.ndarray) -> np.ndarray:
        """For each record, whether it has any of the subjects."""
        owners, digests = self.subjects
        found = np.zeros(len(self.catalog.rows), bool)
        found[owners[np.isin(digests, subjects)]] = True
        return found

    def selections(self, chosen: np.ndarray) -> Iterator[Selection]:
        """The chosen records, in pieces that are cheap to hand to a worker."""
        catalog = self.catalog
        bounds = np.concatenate([[0], np.cumsum(catalog.image_counts)])
        for chunk, (start, end) in enumerate(pairwise(catalog.starts)):
            if places := np.flatnonzero(chosen[start:end]).tolist():
                numbers = catalog.image_numbers[bounds[start] : bounds[end]].tolist()
                images = [self.images[number] for number in numbers]
                own = (bounds[start : end + 1] - bounds[start]).tolist()
                yield chunk, {place: images[own[place] : own[place + 1]] for place in places}

    def load(self, selection: Selection) -> Iterator[tuple[Record, list[ImageFile]]]:
        """Each record with its images. One with an unreadable image becomes a rejection."""
        chunk, chosen = selection
        records = self.catalog.records(chunk)
        for place, images in chosen.items():
            record = records[place]
            for image in reversed(images):
                if image.digest.startswith(UNREADABLE):
                    record = Rejection(record.origin, f"{image.path} {image.digest}")
            yield record, images
