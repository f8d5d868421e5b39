"""Scores of generated answers against references."""

from collections.abc import Sequence


def exact_match(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The share that match a reference, letter case and surrounding white space aside."""
    matches = [
        prediction.strip().casefold() in {each.strip().casefold() for each in accepted}
        for prediction, accepted in zip(predictions, references, strict=True)
    ]
    return sum(matches) / len(matches)
