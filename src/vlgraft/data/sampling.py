"""Draws a seeded sample of rows in one pass, without holding any of them."""

import random


class Sampler:
    """A row that `admits` passes over needs no more work. A later row may displace one it takes."""

    def __init__(self, fraction: float, limit: int | None, seed: int) -> None:
        self._fraction, self._limit = fraction, limit
        self._random = random.Random(seed)
        self._next_pick = self._random.random()
        self.num_candidates = 0  # Rows within the fraction, among which the limit chooses.
        self.reservoir: list[int] = []  # The rows kept so far, if there is a limit.

    def admits(self, index: int) -> bool:
        # One row from each stretch of 1 / fraction rows, which makes the count exact to a row.
        if (index + 1) * self._fraction <= self._next_pick:
            return False
        self.num_candidates += 1
        self._next_pick = self.num_candidates + self._random.random()
        if self._limit is None:
            return True
        if len(self.reservoir) < self._limit:
            self.reservoir.append(index)
            return True
        slot = self._random.randrange(self.num_candidates)
        if slot < self._limit:
            self.reservoir[slot] = index
        return slot < self._limit
