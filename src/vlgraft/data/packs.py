"""Packs rows into prefix trees, where rows that begin alike store that beginning once.

A tree is laid out depth first, so a token's descendants are the tokens straight after it, and one
integer describes attention: query `q` sees key `k` when `k <= q < visible_until[k]`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vlgraft.data.exchanges import Exchanges, common_prefix
from vlgraft.data.records import ImageFile
from vlgraft.data.rows import IMAGE, Row


@dataclass(frozen=True)
class PackShape:
    length: int  # A sequence longer than this gets a longer pack of its own.
    padded: bool = False  # Compiled layers want every pack to have the same length.
    shared: bool = True  # False gives each sequence its own pack.
    lockstep: bool = False  # ZeRO 2 and 3 talk in every pass, so each rank needs as many packs.
    prompt_length: int = 0  # Slots before each sequence, for a soft prompt.


@dataclass(frozen=True)
class Pack:
    token_ids: np.ndarray  # [tokens], 0 at image slots and padding
    positions: np.ndarray  # [tokens], depth in the tree
    visible_until: np.ndarray  # [tokens]
    images: list[ImageFile]
    image_slots: np.ndarray  # [images * tokens per image], where their patches go
    target_slots: np.ndarray  # [targets], the token that predicts each target
    target_ids: np.ndarray  # [targets]
    target_rows: np.ndarray  # [targets], index into the rows that were packed
    num_rows: int
    exchanges: Exchanges | None = None  # With soft prompts, these are what `target_rows` counts.


class Branch(NamedTuple):
    """One path from the root. Patch p of image i has the key `-1 - (i * tokens per image + p)`."""

    inputs: np.ndarray  # Its last token is only ever a target, so it is left out.
    target_depths: np.ndarray
    target_ids: np.ndarray
    row: int


class PrefixTree:
    """All the rows of one step, sorted so that those with a common prefix are neighbours."""

    def __init__(self, rows: Sequence[Row], num_image_tokens: int) -> None:
        self._num_rows = len(rows)
        self._num_image_tokens = num_image_tokens
        images = {image.digest: image for row in rows for image in row.images}
        self._images = list(images.values())
        self._image_numbers = {digest: number for number, digest in enumerate(images)}
        self._branches = sorted(
            (branch for index, row in enumerate(rows) for branch in self._expand(row, index)),
            key=lambda branch: branch.inputs.tobytes(),
        )
        inputs = [branch.inputs for branch in self._branches]
        self._shared = np.array([0] + [common_prefix(*pair) for pair in pairwise(inputs)])
        self._added = np.array([len(each) for each in inputs]) - self._shared

    @property
    def num_tokens(self) -> int:
        return int(self._added.sum())

    def packs(self, shape: PackShape, rank: int = 0, num_ranks: int = 1) -> list[Pack]:
        """This rank's packs. Ranks take neighbouring branches, with about equal tokens."""
        midpoints = np.cumsum(self._added) - self._added / 2
        owners = np.minimum(midpoints * num_ranks // self.num_tokens, num_ranks - 1)
        shares = [self._members(np.flatnonzero(owners == x), shape) for x in range(num_ranks)]
        packs = [self._pack(indices, shape) for indices in shares[rank]]
        wanted = max(map(len, shares)) if shape.lockstep else 1
        return packs + [self._idle_pack(shape)] * (wanted - len(packs))

    def _members(self, branches: np.ndarray, shape: PackShape) -> list[list[int]]:
        """The branches of each pack."""
        members, start, totals = [], 0, np.cumsum(self._added[branches])
        shared = self._shared[branches]
        while start < len(branches):
            room = (
                shape.length - len(self._branches[branches[start]].inputs) if shape.shared else -1
            )
            end = max(start + 1, int(np.searchsorted(totals, totals[start] + room, "right")))
            if end < len(branches) and not shape.padded:
                # The next pack repeats what its first branch shares, so cut between two images.
                first = max(start + 1, (start + end) // 2)
                end -= int(shared[first : end + 1][::-1].argmin())
            members.append(branches[start:end].tolist())
            start = end
        return members

    def _idle_pack(self, shape: PackShape) -> Pack:
        """All padding, for a rank that must take part in a pass but has nothing to add."""
        length = shape.length if shape.padded else 1
        zeros, none = np.zeros(length, np.int64), np.zeros(0, np.int64)
        itself = np.arange(1, length + 1, dtype=np.int32)
        return Pack(zeros, zeros, itself, [], none, none, none, none, self._num_rows)

    def _expand(self, row: Row, row_index: int) -> Iterator[Branch]:
        patches = np.arange(self._num_image_tokens)
        numbers = np.array([self._image_numbers[image.digest] for image in row.images], np.int64)
        image_keys = (-1 - (numbers[:, None] * self._num_image_tokens + patches)).ravel()
        for sequence, token_ids in enumerate(row.sequences):
            ids = np.array(token_ids, np.int64)
            is_target = np.zeros(len(ids), bool)
            for answer in row.answers:
                if answer.sequence == sequence:
                    is_target[answer.start : answer.end] = True
            widths = np.where(ids == IMAGE, self._num_image_tokens, 1)
            keys, targets = np.repeat(ids, widths), np.flatnonzero(np.repeat(is_target, widths))
            is_patch = keys == IMAGE
            keys[is_patch] = image_keys[: is_patch.sum()]
            yield Branch(keys[:-1], targets - 1, keys[targets], row_index)

    def _pack(self, indices: list[int], shape: PackShape) -> Pack:
        branches = [self._branches[index] for index in indices]
        num_tokens = len(branches[0].inputs) + self._added[indices[1:]].sum()
        length = max(num_tokens, shape.length if shape.padded else 0)
        keys, positions = np.zeros(length, np.int64), np.zeros(length, np.int64)
        visible_until = np.arange(1, length + 1, dtype=np.int32)  # Padding sees only itself.

        path = np.zeros(0, np.int64)  # The slot of each token of the current branch.
        target_slots, end = [], 0
        for branch, shared in zip(branches, [0, *self._shared[indices[1:]]], strict=True):
            start, end = end, end + len(branch.inputs) - shared
            keys[start:end] = branch.inputs[shared:]
            positions[start:end] = np.arange(shared, len(branch.inputs))
            path = np.concatenate([path[:shared], np.arange(start, end)])
            visible_until[path] = end
            target_slots.append(path[branch.target_depths])

        image_slots = np.flatnonzero(keys < 0)
        first_patches = -1 - keys[image_slots[:: self._num_image_tokens or 1]]
        return Pack(
            token_ids=keys.clip(min=0),
            positions=positions,
            visible_until=visible_until,
            images=[self._images[number] for number in first_patches // self._num_image_tokens],
            image_slots=image_slots,
            target_slots=np.concatenate(target_slots),
            target_ids=np.concatenate([branch.target_ids for branch in branches]),
            target_rows=np.repeat(
                [branch.row for branch in branches], [len(each.target_ids) for each in branches]
            ),
            num_rows=self._num_rows,
        )


def pack_rows(
    rows: Sequence[Row], num_image_tokens: int, shape: PackShape, rank: int = 0, num_ranks: int = 1
) -> list[Pack]:
    exchanges = Exchanges(rows, shape.prompt_length) if shape.prompt_length else None
    tree = PrefixTree(exchanges.rows if exchanges else rows, num_image_tokens)
    return [replace(pack, exchanges=exchanges) for pack in tree.packs(shape, rank, num_ranks)]
