"""Validation, early stopping, plateaus, the range test and profiling, on the real engine."""

import gzip
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from helpers import (
    MIXED_ROWS,
    PERSONA_ROWS,
    base_models,
    new_graft,
    new_training,
    prepared,
    scored,
    trainable,
)
from vlgraft.config.schema import Settings
from vlgraft.config.training import Checkpointing, TrainSettings
from vlgraft.data.steps import plan_dataset, validation_rows
from vlgraft.errors import UserError
from vlgraft.model.device import local_device
from vlgraft.model.export import export_bundle
from vlgraft.train.profiling import TABLE, TRACE, profiled_steps
from vlgraft.train.range_test import RATES, range_test, suggested_rate
from vlgraft.train.resumable import ResumableRun

# Learning the other rows by heart makes the held-back ones less likely.
OVERFITTING = {
    "rows": [tiny.row("Q", f"{x} " * 3) for x in ("red", "teal", "blue", "green", "yes", "no")],
    "lr": 0.05,
    "batch_size": 9,
    "budget": "30 steps",
    "warmup": 0,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return base_models(tmp_path_factory.mktemp("models"), spare_tokens=4)


def scores_of_export(folder, bundle, training, max_new_tokens=32):
    export_bundle(bundle, folder / "export", local_device())
    rows = validation_rows(training.dataset, training.settings, 0)
    dataset = training.dataset.select(sorted(rows)).flatten_indices()
    settings = Settings(evaluate={"max_new_tokens": max_new_tokens})
    return scored(folder, dataset, settings)


@pytest.mark.parametrize("optimizer", ["adamw", "schedule_free", "sophia"])
def test_validation_changes_no_weight(tmp_path, models, optimizer):
    def run(**validation):
        graft, options = new_graft(models, dropout=0.2), {"optimizer": optimizer, "dropout": 0.1}
        options |= {"sophia": {"every_steps": 2}} if optimizer == "sophia" else {}
        validation |= {"rows": 1}
        options |= {"budget": "5 steps", "validation": validation}
        training = new_training(tmp_path, graft, PERSONA_ROWS, **options)
        list(training.run())
        return trainable(graft), training.progress.validations

    rarely, seen_rarely = run(every_steps=99, samples=0)
    often, seen_often = run(every_steps=2, at_start=True)
    torch.testing.assert_close(often, rarely, rtol=0, atol=0)
    assert (list(seen_rarely), list(seen_often)) == ([5], [0, 2, 4, 5])
    assert (seen_rarely[5].loss, seen_rarely[5].samples) == (seen_often[5].loss, [])
    assert seen_often[0].loss != seen_often[5].loss


@pytest.mark.parametrize("budget", ["1 step", "40 steps"])
def test_samples_are_the_greedy_answers_of_the_export(tmp_path, models, budget):
    pictures = [tiny.picture(tmp_path / f"{x}.png", x).name for x in range(9)]
    rows = [tiny.row(f"Is {x} red?", "no", image=x) for x in pictures]
    rows += [tiny.row(f"Say {x}.", "yes " * 90) for x in range(3)]
    options = {"budget": budget, "lr": 0.02, "validation": {"rows": 4, "samples": 4}}
    training = new_training(tmp_path, new_graft(models), rows, **options)
    last = list(training.run())[-1].step
    training.save(tmp_path / "bundle")
    scores, predictions = scores_of_export(tmp_path, tmp_path / "bundle", training)
    validation = training.progress.validations[last]
    assert validation.loss == pytest.approx(scores["loss"], abs=1e-4)
    assert [x.answer.strip() for x in validation.samples] == [x["prediction"] for x in predictions]
    assert [x.reference for x in validation.samples] == [x["reference"] for x in predictions]
    assert any("<image>" in each.prompt for each in validation.samples)


def test_rows_that_share_any_image_are_held_back_together(tmp_path, models):
    shown = [["a.png"], ["a.png", "b.png"], ["b.png"], ["c.png"], None, None, None]
    rows = [tiny.row(f"Q{index}", "A", image=each) for index, each in enumerate(shown)]
    dataset, settings = (
        prepared(tmp_path, new_graft(models), rows),
        TrainSettings(validation={"rows": 1}),
    )
    found = {tuple(sorted(validation_rows(dataset, settings, seed))) for seed in range(40)}
    assert found == {(0, 1, 2), (3,), (4,), (5,), (6,)}


def test_subset_trains_on_a_share_of_the_images_and_leaves_validation_alone(tmp_path, models):
    pictures = [tiny.picture(tmp_path / f"{x}.png", x).name for x in range(10)]
    rows = [tiny.row(question, "A", image=x) for x in pictures for question in "PQ"]
    dataset, seen = prepared(tmp_path, new_graft(models), rows), {}
    for share in (1, 0.5):
        settings = TrainSettings(subset=share, validation={"rows": 4})
        seen[share] = set(np.concatenate(plan_dataset(dataset, settings, 0)))
        assert not seen[share] & set(validation_rows(dataset, settings, 0))
    assert (len(seen[1]), len(seen[0.5]), len({x // 2 for x in seen[0.5]})) == (16, 8, 4)


def test_sample_of_a_document_continues_its_beginning(tmp_path):
    graft = new_graft(base_models(tmp_path, vision=None), lora=False)
    graft.language.model.norm.requires_grad_(True)
    rows = [{"text": f"{x} " + " ".join(tiny.CORPUS) * 2} for x in range(4)]
    training = new_training(tmp_path, graft, rows, lr=0, validation={"rows": 1, "samples": 1})
    list(training.run())
    (sample,) = training.progress.validations[3].samples
    ids = graft.tokenizer(sample.prompt, return_tensors="pt").input_ids
    new = AutoModelForCausalLM.from_pretrained(tmp_path / "language").generate(
        ids, max_new_tokens=32
    )
    assert ids.shape == (1, 32)
    assert sample.answer == graft.tokenizer.decode(new[0, 32:], skip_special_tokens=True)


def test_early_stopping_ships_the_best_step_even_after_a_restart(tmp_path, models):
    validation = {"rows": 2, "every_steps": 1, "patience": 3}
    for expected_to_train in (True, False):
        run = ResumableRun(tmp_path / "checkpoints", "run", Checkpointing(keep=1))
        options = OVERFITTING | {"validation": validation, "progress": run.progress}
        training = new_training(tmp_path, new_graft(models), **options)
        assert bool(list(run.steps(training, tmp_path / "output"))) == expected_to_train
        losses = [each.loss for each in run.progress.validations.values()]
        assert len(run.progress.steps) == losses.index(min(losses)) + 1 + 3 < 30
        scores = scores_of_export(tmp_path, tmp_path / "output", training, 1)[0]
        assert scores["loss"] == pytest.approx(min(losses), abs=1e-4)
        assert not (tmp_path / "output/resume").exists()


def test_plateau_lowers_the_rate_when_validation_stalls(tmp_path, models):
    options = {"schedule": "plateau", "plateau": {"patience": 0}, "budget": "8 steps"}
    validation = {"rows": 2, "every_steps": 1}
    training = new_training(
        tmp_path, new_graft(models), validation=validation, **OVERFITTING | options
    )
    rates = [each.lr for each in training.run()]
    losses = [each.loss for each in training.progress.validations.values()]
    stalls = [loss >= min(losses[:i], default=1e9) for i, loss in enumerate(losses)]
    assert rates == pytest.approx([0.05 / 2 ** sum(stalls[:step]) for step in range(8)])
    assert rates[-1] < rates[0]


def test_one_cycle_leaves_the_betas_alone(tmp_path, models):
    training = new_training(tmp_path, new_graft(models), schedule="one_cycle", betas=(0.7, 0.8))
    list(training.run())
    assert training.learner.engine.optimizer.param_groups[0]["betas"] == (0.7, 0.8)


def test_range_test_suggests_a_rate_that_trains_well(tmp_path, models):
    def training(own):
        return new_training(tmp_path, new_graft(models), MIXED_ROWS * 4, **own.model_dump())

    settings = TrainSettings(lr="auto", batch_size=4, budget="20 steps")
    curve = range_test(training, settings)
    assert [rate for rate, _ in curve] == RATES[: len(curve)]

    def final_loss(factor):
        own = settings.model_copy(update={"lr": suggested_rate(curve) * factor})
        return sum(each.loss for each in list(training(own).run())[-5:])

    assert final_loss(1) < min(final_loss(0.01), final_loss(100))


def test_profile_has_the_steps_that_were_asked_for(tmp_path, models):
    training = new_training(tmp_path, new_graft(models), budget="9 steps")
    assert len(list(profiled_steps(training, 2, tmp_path))) == 4
    events = json.loads(gzip.decompress((tmp_path / TRACE).read_bytes()))["traceEvents"]
    steps = {each["name"] for each in events if each.get("name", "").startswith("ProfilerStep")}
    assert steps == {"ProfilerStep#2", "ProfilerStep#3"}
    assert "aten::mm" in (tmp_path / TABLE).read_text()
    with pytest.raises(UserError, match="a budget of 10 steps"):
        list(profiled_steps(training, 8, tmp_path))
