"""Cuts a pack into runs of queries, so that attention skips the branches that they cannot see."""

import numpy as np

STRIDE = 128  # Within a branch too: its first queries see none of its last keys.
PAIRS_PER_CALL = 6000  # Starting a CPU kernel takes as long as this many query-key pairs.


def attention_runs(
    positions: np.ndarray, visible_until: np.ndarray
) -> list[tuple[slice, np.ndarray]]:
    """Each run's queries, and the keys they may see: its first one's ancestors, and its own."""
    is_start = (np.diff(positions, prepend=-2) != 1) | (positions % STRIDE == 0)
    starts = np.flatnonzero(is_start).tolist()
    bounds = [0]
    for start, end in zip(starts[1:], [*starts[2:], len(positions)], strict=False):
        before, added = start - bounds[-1], end - start
        unseen = positions[bounds[-1]] + before - positions[start]
        if added * (before + unseen) > PAIRS_PER_CALL:  # The pairs that a cut here would save.
            bounds.append(start)
    runs = []
    for start, end in zip(bounds, [*bounds[1:], len(positions)], strict=True):
        ancestors = np.flatnonzero(visible_until[:start] > start)
        runs.append((slice(start, end), np.concatenate([ancestors, np.arange(start, end)])))
    return runs
