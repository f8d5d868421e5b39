"""Holds out test rows by image content, so that no test image is ever trained on."""

import math
from collections import Counter

import xxhash

from vlgraft.config.schema import Holdout
from vlgraft.data.digests import combined_digest
from vlgraft.data.records import Record
from vlgraft.data.sources import SourceFile
from vlgraft.errors import UserError


def subjects(source: SourceFile, record: Record) -> list[str]:
    """What a row is about: its images or, if it has none, its questions."""
    if record.image_paths:
        return [source.image_digests[path] for path in record.image_paths]
    return [combined_digest(turn.text for turn in record.turns if turn.role == "user")]


def held_out_subjects(source: SourceFile, holdout: Holdout, seed: int) -> set[str]:
    """The subjects of the test rows. The order of the rows in the file does not matter."""
    rows = [subjects(source, record) for record in source.records]
    groups = _connected_groups(rows)
    sizes = Counter(groups[row[0]] for row in rows)
    wanted = min(math.ceil(holdout.fraction * len(rows)), holdout.max_rows)
    most = min(max(2 * wanted, min(sizes.values())), len(rows) / 2)

    chosen, num_rows = set(), 0
    for group in sorted(sizes, key=lambda name: xxhash.xxh3_64_intdigest(name.encode(), seed)):
        # An image with a great many rows, such as a logo, would swamp the score.
        if num_rows < wanted and num_rows + sizes[group] <= most:
            chosen.add(group)
            num_rows += sizes[group]
    if not chosen:
        raise UserError(
            f"No test rows can be held out from {source.path}: its {len(rows)} usable row(s) all "
            "share images or a question. Add more, or set data.test.source."
        )
    return {subject for subject, group in groups.items() if group in chosen}


def _connected_groups(rows: list[list[str]]) -> dict[str, str]:
    """Maps each subject to the smallest one that rows with several images link it to."""
    parents = {subject: subject for row in rows for subject in row}

    def root(subject: str) -> str:
        while parents[subject] != subject:
            parents[subject] = parents[parents[subject]]
            subject = parents[subject]
        return subject

    for row in rows:
        roots = {root(subject) for subject in row}
        parents.update(dict.fromkeys(roots, min(roots)))
    return {subject: root(subject) for subject in parents}
