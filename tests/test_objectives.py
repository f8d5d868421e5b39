"""`rank` and `dro`, on worked examples and on real rows."""

import csv
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tiny
from helpers import base_models, new_graft, new_training
from vlgraft.config.hardware import Hardware
from vlgraft.config.training import TrainSettings
from vlgraft.model.batches import Batch
from vlgraft.model.packed import Losses
from vlgraft.train.objectives import OBJECTIVES


def on_losses(losses, batch_size=None, **settings):
    """Each row is a pack of its own, with as many targets as its place and that mean loss."""
    means = torch.tensor(losses, dtype=torch.float32, requires_grad=True)

    def batch(rows):
        return Batch(rows, [None] * len(rows), np.array(rows) + 1)

    def forward(batch, number):
        row = batch.rows[number]
        return Losses(torch.eye(len(batch.rows))[number] * means[row] * (row + 1))

    engine = SimpleNamespace(device="cpu")
    learner = SimpleNamespace(engine=engine, forward=forward, backward=torch.Tensor.backward)
    own = TrainSettings(batch_size=batch_size or len(losses), **settings)
    whole, loader = batch(list(range(len(losses)))), SimpleNamespace(batch=batch)
    outcome = OBJECTIVES[own.objective](learner, whole, own, loader)
    assert means.grad.tolist() == pytest.approx(outcome.row_weights)  # So they are detached.
    assert outcome.row_losses == pytest.approx(losses)
    return outcome


def test_uniform_is_the_mean_over_targets():
    assert on_losses([3, 6]).loss == pytest.approx(5)


def test_rank_averages_its_portion():
    outcome = on_losses([5, 1, 4, 2], objective="rank", rank={"fraction": 0.5, "portion": 1})
    assert (outcome.loss, outcome.row_weights.tolist()) == (1.5, [0, 0.5, 0, 0.5])
    assert on_losses([5, 1, 4, 2], objective="rank").loss == 4.5


def test_rank_trains_on_the_nearest_row_of_a_step_too_short_for_its_portion():
    rank = {"fraction": 0.25, "portion": 2}
    assert on_losses([1, 9, 5], batch_size=8, objective="rank", rank=rank).loss == 5


def test_dro_weighs_by_a_softmax_of_the_losses():
    outcome = on_losses([1, 2, 3], objective="dro")
    assert outcome.row_weights == pytest.approx([0.0900, 0.2447, 0.6652], abs=1e-4)
    assert outcome.loss == pytest.approx(2.5752, abs=1e-4)
    gentle = on_losses([1, 2, 3], objective="dro", dro={"kl_reg": 10})
    assert gentle.loss == pytest.approx(2.0666, abs=1e-4)


@pytest.mark.parametrize("objective", ["rank", "dro"])
def test_one_graph_is_alive_at_a_time_however_large_the_pool(tmp_path, objective):
    graft, events = new_graft(base_models(tmp_path)), []

    def note(_, __, output):
        if output.requires_grad:
            events.append(1)
            output.register_hook(lambda _: events.append(-1))

    graft.projector.register_forward_hook(note)
    rows = [tiny.row("Q", f"{x} {x}", image="a.png") for x in range(8)]
    options = {"objective": objective, "batch_size": 8, "budget": "1 step"}
    list(new_training(tmp_path, graft, rows, Hardware(pack_length=1), **options).run())
    assert events == [1, -1] * {"rank": 4, "dro": 8}[objective]


@pytest.mark.parametrize("objective", ["rank", "dro"])
def test_row_weights_put_the_mislabelled_row_first(tmp_path, objective):
    rows = [tiny.row(f"Is {x} red?", "no" if x == 5 else "yes") for x in range(8)]
    options = {"objective": objective, "batch_size": 8, "budget": "12 steps", "lr": 0.005}
    training = new_training(
        tmp_path, new_graft(base_models(tmp_path, vision=None)), rows, **options
    )
    list(training.run())
    training.ledger.write_csv(tmp_path / "weights.csv", training.dataset)
    table = list(csv.DictReader((tmp_path / "weights.csv").read_text().splitlines()))
    assert (table[0]["row"], {each["times_drawn"] for each in table}) == ("5", {"12"})
    assert sum(float(each["mean_weight"]) for each in table) == pytest.approx(8, abs=0.01)
