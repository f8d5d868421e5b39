"""Scores of held-out text, and of generated answers against references."""

import math
from collections.abc import Iterable, Sequence


def bits_per_byte(total_loss: float, texts: Iterable[str]) -> float | None:
    """Unlike the loss for each token, it compares models with different tokenizers."""
    num_bytes = sum(len(text.encode()) for text in texts)
    return total_loss / math.log(2) / num_bytes if num_bytes else None


def exact_match(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The share that match a reference, letter case and surrounding white space aside."""
    matches = [
        prediction.strip().casefold() in {each.strip().casefold() for each in accepted}
        for prediction, accepted in zip(predictions, references, strict=True)
    ]
    return sum(matches) / len(matches)
