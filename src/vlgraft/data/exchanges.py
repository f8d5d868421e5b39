"""Other views of a dialogue's row: all of its text as targets, or one row for each answer."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import groupby

import numpy as np
from msgspec.structs import replace

from vlgraft.data.rows import IMAGE, Answer, Row

ALIKE_ABOVE_BLEU = 20


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def with_context_targets(row: Row) -> Row:
    """Every token of text but the first is a target. Images are not."""
    answers: list[Answer] = []
    for answer in row.answers:
        ids = row.sequences[answer.sequence]
        start = answers[-1].end if answers else 0
        if answers and answers[-1].sequence != answer.sequence:
            start = common_prefix(np.array(row.sequences[answers[-1].sequence]), np.array(ids))
        for is_text, run in groupby(range(max(start, 1), answer.start), lambda x: ids[x] != IMAGE):  # noqa: B023
            if is_text and (places := list(run)):
                answers.append(Answer(answer.sequence, places[0], places[-1] + 1, is_context=True))
        answers.append(answer)
    return replace(row, answers=answers)


class Exchanges:
    """A step's answers, each as a row of its own after the slots of a soft prompt.

    A prompt is chosen for each answer from the text before it, as at inference. The prefix tree
    then shares a dialogue's earlier turns again.
    """

    def __init__(self, rows: Sequence[Row], prompt_length: int) -> None:
        self.rows: list[Row] = []
        owners, contexts = [], []
        for owner, row in enumerate(rows):
            targets = []
            for answer in row.answers:
                targets.append(Answer(0, answer.start + prompt_length, answer.end + prompt_length))
                if not answer.is_context:
                    ids = row.sequences[answer.sequence][: answer.end]
                    sequence, images = [*[0] * prompt_length, *ids], row.images[: ids.count(IMAGE)]
                    self.rows.append(
                        replace(row, sequences=[sequence], answers=targets, images=images)
                    )
                    contexts.append([each for each in ids[: answer.start] if each != IMAGE])
                    owners.append(owner)
                    targets = []
        self.num_owners, self.owners = len(rows), np.array(owners)
        self.num_targets = np.array([row.num_targets for row in self.rows])
        # The contexts, end to end, as places in a list of their distinct tokens.
        self.token_ids, self.contexts = np.unique(np.concatenate(contexts), return_inverse=True)
        self.context_starts = np.cumsum([0, *map(len, contexts[:-1])])

    @cached_property
    def are_alike(self) -> np.ndarray:
        """[exchanges, exchanges]: whether two have much the same persona."""
        personas, places = np.unique([row.persona for row in self.rows], return_inverse=True)
        alike = np.array([[_are_alike(first, second) for second in personas] for first in personas])
        return alike[np.ix_(places, places)]


@lru_cache(maxsize=2**16)
def _are_alike(first: str, second: str) -> bool:
    from sacrebleu import sentence_bleu

    return first == second or sentence_bleu(first, [second]).score > ALIKE_ABOVE_BLEU
