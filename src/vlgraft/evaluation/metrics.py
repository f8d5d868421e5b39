"""Scores of generated answers against references."""

from collections.abc import Sequence


def exact_match(predictions: Sequence[str], references: Sequence[str]) -> float:
    """The share that match, letter case and surrounding white space aside."""
    matches = [
        prediction.strip().casefold() == reference.strip().casefold()
        for prediction, reference in zip(predictions, references, strict=True)
    ]
    return sum(matches) / len(matches)
