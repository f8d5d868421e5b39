"""Chooses one split's records, and writes them as token rows."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from vlgraft.config.evaluation import is_for_testing
from vlgraft.config.schema import Settings
from vlgraft.data.encode import RowEncoder
from vlgraft.data.records import Origin
from vlgraft.data.rows import Row, writing_rows
from vlgraft.data.source import Source
from vlgraft.data.split import held_out_subjects
from vlgraft.data.tally import SEEN_IN_TRAINING, Tally, check_rejections
from vlgraft.data.tokenizing import tokenize
from vlgraft.errors import UserError

NO_SUBJECTS = np.array([], bytes)


def prepare_split(
    split: str,
    settings: Settings,
    read: Callable[[str], Sequence[Source]],
    encoder: RowEncoder,
    folder: Path,
    tally: Tally,
) -> None:
    """Writes the dataset to `folder`. `read` returns a split's sources.

    `tally` is filled in even if this fails, when its list of rejections matters most.
    """
    is_held_out = not settings.data.sources("test")
    is_testing, is_taken = is_for_testing(split), split == "test" and is_held_out
    sources = read("finetune" if is_taken else split)
    test_subjects = trained_images = NO_SUBJECTS
    if is_held_out:
        test_subjects = held_out_subjects(read("finetune"), settings.data.holdout, settings.seed)
    if is_testing and not is_taken:
        training = [*read("pretrain"), *read("finetune")]
        trained_images = np.concatenate([source.image_subjects() for source in training])
        trained_images, test_subjects = np.setdiff1d(trained_images, test_subjects), NO_SUBJECTS

    with writing_rows(folder) as writer:
        for number, source in enumerate(sources):
            is_test = source.is_about(test_subjects)
            if is_taken:  # The fine-tuning split accounts for the source.
                chosen, weight = is_test, None
            else:
                chosen, weight = source.catalog.in_sample & ~is_test, source.settings.weight
                tally.held_out += int(is_test.sum())
                tally.notes += source.catalog.summary.remarks
            seen = set(source.catalog.rows[source.is_about(trained_images)].tolist())
            num_rejected = len(tally.rejections)
            on_all_text = not is_testing and source.settings.loss_on == "all"
            results = tokenize(source, chosen, encoder, settings, tally, is_testing, on_all_text)
            writer.write(_rows(results, seen, tally), number, weight)
            rejections, share = tally.rejections[num_rejected:], settings.data.max_rejected
            check_rejections(rejections, source.num_rows, source.name, share)

        names = ", ".join(source.name for source in sources)
        if is_held_out and not len(test_subjects) and split in ("finetune", "test"):
            raise UserError(
                f"No test rows can be held out from {names}: its usable rows all share an image, "
                "a question or a passage. Add more, or set data.test.source."
            )
        if not tally.rows:
            raise UserError(
                f"{names} leaves no rows for {split}: {tally.held_out} are held out and "
                f"{len(tally.rejections)} are unusable."
            )


def _rows(
    results: Iterator[tuple[Origin, Row | str]], seen: set[int], tally: Tally
) -> Iterator[Row]:
    for origin, result in results:
        if isinstance(result, Row):
            if origin.index in seen:
                tally.note(origin, SEEN_IN_TRAINING)
            yield result
