"""Seeded property tests of prefix trees and of the order of rows."""

import random

import numpy as np
import pytest

from vlgraft.config.training import TrainSettings
from vlgraft.data import runs
from vlgraft.data.packs import PackShape, PrefixTree
from vlgraft.data.records import ImageFile
from vlgraft.data.rows import IMAGE, Answer, Row
from vlgraft.data.steps import plan_steps
from vlgraft.train.sizing import compiled_shape

PATCHES = 3


def random_row(rng):
    """With so few distinct tokens, rows often share a prefix or hold each other whole."""
    ids = rng.choices([1, 257, IMAGE], k=rng.randint(1, 5)) + rng.choices([1, 257], k=3)
    sequences = [ids] + [[*ids[:2], 257, 1, 1]] * (rng.random() < 0.2)
    answers = [
        Answer(i, len(each) - rng.randint(1, 3), len(each)) for i, each in enumerate(sequences)
    ]
    images = [ImageFile("", rng.choice("ab")) for _ in range(ids.count(IMAGE))]
    return Row(0, sequences, answers, images, 0, 0)


def spelled_out(ids, images):
    digests, tokens = iter(image.digest for image in images), []
    for token in ids:
        digest = next(digests) if token == IMAGE else None
        tokens += [(digest, patch) for patch in range(PATCHES)] if digest else [token]
    return tuple(tokens)


def contexts_in_rows(rows):
    return [
        (index, spelled_out(ids[:place], row.images), ids[place])
        for index, row in enumerate(rows)
        for answer, ids in zip(row.answers, row.sequences, strict=True)
        for place in range(answer.start, answer.end)
    ]


def contexts_in_pack(pack):
    tokens = pack.token_ids.tolist()
    patches = spelled_out([IMAGE] * len(pack.images), pack.images)
    for slot, patch in zip(pack.image_slots, patches, strict=True):
        tokens[slot] = patch
    seen = [[k for k in range(q + 1) if q < pack.visible_until[k]] for q in range(len(tokens))]
    assert [len(keys) - 1 for keys in seen] == pack.positions.tolist()
    targets = zip(
        pack.target_rows.tolist(), pack.target_slots, pack.target_ids.tolist(), strict=True
    )
    return [(row, tuple(tokens[k] for k in seen[slot]), token) for row, slot, token in targets]


@pytest.mark.parametrize("seed", range(5))
def test_each_target_appears_once_and_sees_exactly_its_own_row(seed):
    rng = random.Random(seed)
    for _ in range(100):
        rows = [random_row(rng) for _ in range(rng.randint(1, 12))]
        shape = PackShape(rng.randint(18, 60), rng.random() < 0.5, rng.random() < 0.9)
        tree, num_ranks = PrefixTree(rows, PATCHES), rng.randint(1, 4)
        packs = [pack for rank in range(num_ranks) for pack in tree.packs(shape, rank, num_ranks)]
        found = [context for pack in packs for context in contexts_in_pack(pack)]
        assert sorted(map(repr, found)) == sorted(map(repr, contexts_in_rows(rows)))
        lengths = {len(pack.token_ids) for pack in packs}
        assert lengths == {shape.length} if shape.padded else max(lengths) <= shape.length


def test_every_distinct_prefix_is_stored_once():
    rng = random.Random(0)
    for _ in range(100):
        rows = [random_row(rng) for _ in range(10)]
        paths = [spelled_out(ids, row.images) for row in rows for ids in row.sequences]
        prefixes = {path[:end] for path in paths for end in range(1, len(path))}
        (pack,) = PrefixTree(rows, PATCHES).packs(PackShape(1000))
        assert len(pack.token_ids) == len(prefixes)


def test_runs_of_queries_hold_every_key_that_they_see(monkeypatch):
    rng, num_skipped = random.Random(0), 0
    for _ in range(200):
        monkeypatch.setattr(runs, "PAIRS_PER_CALL", rng.choice([0, 20, 200]))
        monkeypatch.setattr(runs, "STRIDE", rng.randint(2, 20))
        rows = [random_row(rng) for _ in range(rng.randint(1, 12))]
        pack = PrefixTree(rows, PATCHES).packs(PackShape(100, padded=rng.random() < 0.3))[0]
        slots = list(range(len(pack.positions)))
        found = runs.attention_runs(pack.positions, pack.visible_until)
        assert [slot for queries, _ in found for slot in slots[queries]] == slots
        for queries, keys in found:
            seen = [k for k in slots if any(k <= q < pack.visible_until[k] for q in slots[queries])]
            assert keys.tolist() == seen
            num_skipped += queries.stop - len(keys)
    assert num_skipped > 0


def test_a_pack_ends_between_images_rather_than_repeat_one():
    images = [ImageFile(name, name) for name in "abc"]
    rows = [
        Row(0, [[IMAGE, n, n, n]], [Answer(0, 2, 4)], [x], 0, 0) for x in images for n in (1, 2, 3)
    ]
    packs = PrefixTree(rows, 10).packs(PackShape(45))
    assert sorted(image for pack in packs for image in pack.images) == images


def steps_of(groups, seed=0, **settings):
    return plan_steps(np.array(groups), np.full(len(groups), 10), TrainSettings(**settings), seed)


def test_each_epoch_has_every_row_once_in_a_new_seeded_order():
    groups = np.random.default_rng(0).integers(0, 20, 50)
    first, second = np.concatenate(steps_of(groups, batch_size=8, budget="2 epochs")).reshape(2, 50)
    assert sorted(first) == sorted(second) == list(range(50))
    assert list(first) != list(second)
    assert list(steps_of(groups, batch_size=50)[0]) == list(first)
    assert list(steps_of(groups, seed=1, batch_size=50)[0]) != list(first)


@pytest.mark.parametrize(
    ("budget", "sizes"),
    [
        ("4 steps", [4, 4, 2, 4]),
        ("1 epoch", [4, 4, 2]),
        ("0.5 epochs", [4, 4]),
        ("1.1e2 tokens", [4, 4, 2, 4]),
    ],
)
def test_budget(budget, sizes):
    assert [len(step) for step in steps_of(range(10), batch_size=4, budget=budget)] == sizes


@pytest.mark.parametrize(("rows_per_image", "images_per_step"), [(1, 6), (3, 2), (6, 1)])
def test_rows_of_one_image_are_drawn_together(rows_per_image, images_per_step):
    groups = np.arange(6000) % 1000
    steps = steps_of(groups, batch_size=6, rows_per_image=rows_per_image)
    assert np.median([len(set(groups[step])) for step in steps]) == images_per_step


def test_compiled_packs_fit_the_step_the_limit_and_the_longest_row():
    assert compiled_shape([4000, 4100], 300, limit=32768) == PackShape(4352, padded=True)
    assert compiled_shape([20000], 300, limit=8192) == PackShape(6912, padded=True)
    assert compiled_shape([500], 2000, limit=1024) == PackShape(2048, padded=True)
