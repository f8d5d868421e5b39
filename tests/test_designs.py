"""Projectors, soft prompts and adapters beyond the usual ones, from training to a loaded export."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import plain_methods as plain
import tiny
from helpers import (
    PERSONA_ROWS,
    base_models,
    new_graft,
    new_training,
    prepared,
    scored,
    trainable,
    trained,
)
from reference import RowByRow
from vlgraft.config.model import Design
from vlgraft.config.schema import Settings
from vlgraft.data.rows import read_rows
from vlgraft.errors import UserError
from vlgraft.model.bundle import load_bundle, save_bundle
from vlgraft.model.device import local_device
from vlgraft.model.export import export_bundle
from vlgraft.model.portable import PatchProjector, PixelShuffle
from vlgraft.train.parts import graft_for_stage
from vlgraft.train.progress import Progress
from vlgraft.train.stage import training_for_stage

TEXT_ROWS = [{key: row[key] for key in ("conversations", "system")} for row in PERSONA_ROWS[-3:]]
PROMPTS = {"soft_prompts": 3, "soft_prompt_length": 2}
DESIGNS = {
    "linear": {"projector_depth": 1, "patch_positions": "each"},
    "deep": {"projector_depth": 3, "pixel_shuffle": 2, "patch_positions": "xy"},
    "prompted": PROMPTS | {"pixel_shuffle": 4},
}

WITHOUT_VLGRAFT = """
import json, sys
sys.modules["vlgraft"] = None
answers = []
for folder in sys.argv[2:]:
    sys.path.insert(0, folder)
    from modeling_vlgraft import load_model

    model, processor = load_model(folder)
    image = {"type": "image", "path": sys.argv[1]}
    content = [image, {"type": "text", "text": "What colour is it?"}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
    )
    output = model.generate(**inputs, max_new_tokens=5)[0, inputs.input_ids.shape[1]:]
    answers.append(processor.decode(output, skip_special_tokens=True).strip())
print(json.dumps(answers))
"""


def graft_with(folder, model=None, finetune=None, family="llama", vision="siglip", **options):
    model = {"precision": "fp32"} | (model or {}) | ({} if vision else {"vision": None})
    settings = Settings(model=model, finetune=finetune or {})
    models = base_models(
        folder, family, vision, design=settings.model.design.model_dump(), **options
    )
    return graft_for_stage("finetune", settings, models)


def evaluated(folder, graft, rows):
    save_bundle(graft, folder / "bundle")
    assert export_bundle(folder / "bundle", folder / "export", local_device()) < 1e-4
    settings = Settings(evaluate={"max_new_tokens": 5}, model=graft.base_models.design.model_dump())
    return scored(folder, prepared(folder, graft, rows), settings)


def test_pixel_shuffle_joins_squares_of_neighbours():
    joined = PixelShuffle(2)(torch.arange(16.0).view(1, 16, 1))[0].tolist()
    assert joined == [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]


@pytest.mark.parametrize("positions", ["none", "xy", "each"])
def test_projector_is_an_mlp_and_then_adds_positions(positions):
    torch.manual_seed(0)
    projector, features = PatchProjector(8, 512, 3, positions, side=4), torch.randn(2 * 16, 8)
    mlp = projector.linear_3(F.gelu(projector.linear_2(F.gelu(projector.linear_1(features)))))
    added = (projector(features) - mlp).view(2, 4, 4, 512)
    for y, x in [(0, 0), (1, 3), (3, 2)]:
        expected = {
            "none": lambda *_: torch.zeros(512),
            "xy": lambda y, x: projector.y[y, 0] + projector.x[0, x],
            "each": lambda y, x: projector.each[y, x],
        }[positions](y, x)
        torch.testing.assert_close(added[:, y, x], expected.expand(2, -1))
    for table in projector.parameters(recurse=False):
        assert table.std().item() == pytest.approx(0.02, rel=0.1)


def test_what_stock_llava_lacks_trains_exports_and_loads_without_vlgraft(tmp_path):
    expected, rows = [], [tiny.row("<image>\nWhat colour is it?", "red", image="a.png")]
    for name, design in DESIGNS.items():
        graft = graft_with(folder := tmp_path / name, design, vision="clip")
        before = {key: each.clone() for key, each in trainable(graft).items()}
        trained(folder, graft, PERSONA_ROWS, lr=0.01)
        assert not [key for key, each in trainable(graft).items() if each.equal(before[key])]
        assert graft.base_models.num_image_tokens() == 16 // design.get("pixel_shuffle", 1) ** 2
        scores, (prediction,) = evaluated(folder, graft, rows)
        expected.append(prediction["prediction"])
        again = load_bundle(folder / "bundle", local_device())
        if not again.soft_prompts:
            (step,) = trained(folder, again, rows, budget="1 step")
            assert scores["loss"] == pytest.approx(step.loss, abs=1e-4)
        with pytest.raises((OSError, ValueError)):  # It would silently lack the trained parts.
            AutoModelForImageTextToText.from_pretrained(folder / "export")
    exports = [tmp_path / name / "export" for name in DESIGNS]
    command = [sys.executable, "-c", WITHOUT_VLGRAFT, folder / "a.png", *exports]
    assert json.loads(subprocess.check_output(command).splitlines()[-1]) == expected


def test_user_is_told_before_training_if_the_export_will_not_be_stock(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    models = base_models(tmp_path)
    dataset = prepared(tmp_path, new_graft(models))
    for design in ({}, {"projector_depth": 1}):
        own = replace(models, design=Design(**design))
        training_for_stage("finetune", Settings(model=design), own, None, dataset, Progress())
        assert ("vlgraft.load_model" in capsys.readouterr().out) == bool(design)
    with pytest.raises(UserError, match="no system messages that differ"):
        training_for_stage("finetune", Settings(model=PROMPTS), models, None, dataset, Progress())


@pytest.mark.parametrize("weights", [{}, {"selective_weight": 3, "contrastive_weight": 0}])
def test_soft_prompt_loss_is_the_sum_of_its_four_terms(tmp_path, weights):
    graft = graft_with(tmp_path, PROMPTS, {"prompt_loss": weights}, spare_tokens=4)
    graft.projector.calibrate(torch.randn(50, 32))
    rows = read_rows(prepared(tmp_path, graft, PERSONA_ROWS), range(len(PERSONA_ROWS)))
    own = dict(graft.soft_prompts.named_parameters())
    expected = plain.prompt_loss(RowByRow(graft), own, rows, **weights).item()
    (step,) = trained(tmp_path, graft, PERSONA_ROWS, batch_size=99, budget="1 step")
    assert step.loss == pytest.approx(expected, abs=1e-4)


def test_noise_moves_the_selection_term_and_keeps_it_a_divergence(tmp_path):
    def loss(**options):
        graft = graft_with(tmp_path, PROMPTS, {"prompt_loss": options}, vision=None)
        return trained(tmp_path, graft, TEXT_ROWS, budget="1 step")[0].loss

    assert loss(selective_weight=0) < loss() < loss(noise=50) == loss(noise=50)


@pytest.mark.parametrize("count", [1, 3])
def test_evaluation_uses_the_prompt_that_the_question_alone_chooses(tmp_path, count):
    graft = graft_with(tmp_path, PROMPTS | {"soft_prompts": count}, spare_tokens=4)
    graft.projector.calibrate(torch.randn(50, 32))
    model, own = RowByRow(graft), dict(graft.soft_prompts.named_parameters())
    rows = plain.exchanges(read_rows(prepared(tmp_path, graft, PERSONA_ROWS), range(9)))
    for prompt, row in zip(own["vectors"].data, rows[-3:], strict=False):  # So that choices differ.
        context = [x for x in row.sequences[0][: row.answers[0].start] if x >= 0]
        prompt += model.language.get_input_embeddings().weight[context].mean(0) - prompt.mean(0)
    chosen = plain.prompt_scores(model, own, rows).argmax(1).tolist() if count > 1 else [0] * 10
    total = sum(
        F.cross_entropy(*model.predictions(row, own["vectors"][number])[:2], reduction="sum")
        for row, number in zip(rows, chosen, strict=True)
    )
    scores, predictions = evaluated(tmp_path, graft, PERSONA_ROWS)
    assert scores["loss"] == pytest.approx(
        total.item() / sum(x.num_targets for x in rows), abs=1e-4
    )
    assert [each["soft_prompt"] for each in predictions] == chosen
    shares = [scores[f"soft_prompt_{number}_share"] for number in range(count)]
    assert shares == [chosen.count(number) / 10 for number in range(count)]
    assert len(set(chosen)) >= min(count, 2)


@pytest.mark.parametrize("variant", ["rslora", "dora", "pissa"])
def test_lora_variant_changes_training_and_loads_with_stock_peft(tmp_path, variant):
    rows, losses = [tiny.row("Is it red?", "yes or no")], {}
    for lora in ({}, {variant: True}):
        graft = graft_with(tmp_path, finetune={"lora": lora | {"rank": 4}}, vision=None)
        losses[bool(lora)] = [each.loss for each in trained(tmp_path, graft, rows, lr=0.01)]
    assert losses[True][0] == pytest.approx(losses[False][0], abs=1e-4)
    assert losses[True][2] != pytest.approx(losses[False][2], abs=1e-3)

    scores = evaluated(tmp_path, graft, rows)[0]
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "language")
    (row,) = read_rows(prepared(tmp_path, graft, rows), [0])
    ids, start = torch.tensor(row.sequences[0]), row.answers[0].start
    logits = PeftModel.from_pretrained(base, tmp_path / "bundle/adapter")(ids[None]).logits[0]
    expected = F.cross_entropy(logits[start - 1 : -1], ids[start:]).item()
    assert scores["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_each_part_trains_at_its_own_rate_and_no_other_moves(tmp_path, precision):
    rates = {"embeddings": 2e-4, "head": 3e-4, "norms": 4e-4, "projector": 5e-4}
    own = {"parts": [*rates, "lora"], "part_lr": rates}
    graft = graft_with(tmp_path, {"precision": precision}, own, "qwen3")
    everything = [*graft.language.named_parameters(), *graft.projector.named_parameters()]
    before = {name: weight.detach().clone() for name, weight in everything}
    trained(tmp_path, graft, lr=1e-4, budget="1 step", warmup=0, batch_size=7, **own)
    marks = {"embed_": 2e-4, "lm_head": 3e-4, "norm": 4e-4, "linear_": 5e-4, "lora_B": 1e-4}
    for name, weight in everything:  # AdamW's first step is its rate.
        expected = next((rate for mark, rate in marks.items() if mark in name), 0)
        assert (weight - before[name]).abs().max().item() == pytest.approx(expected, rel=0.02), name
    save_bundle(graft, tmp_path / "bundle")
    export_bundle(tmp_path / "bundle", tmp_path / "export", local_device())


@pytest.mark.parametrize(("family", "precision"), [("gpt2", "bf16"), ("phi", "fp16")])
def test_embeddings_train_before_frozen_layer_norms_of_16_bits(tmp_path, family, precision):
    graft = graft_with(tmp_path, {"precision": precision}, {"parts": ["embeddings"]}, family, None)
    steps = trained(tmp_path, graft, TEXT_ROWS, lr=0.01)
    assert steps[-1].loss < steps[0].loss
    save_bundle(graft, tmp_path / "bundle")
    export_bundle(tmp_path / "bundle", tmp_path / "export", local_device())


@pytest.mark.parametrize(
    ("own", "key"),
    [
        ({"optimizer": "sophia"}, "sophia.every_steps"),
        ({"schedule": "plateau", "validation": {"rows": 1, "every_steps": 3}}, "plateau.patience"),
        ({"validation": {"rows": 1, "patience": 8}}, "validation.patience"),
    ],
)
def test_method_that_could_never_act_within_the_budget_is_refused(tmp_path, own, key):
    models, settings = base_models(tmp_path), Settings(finetune=own | {"budget": "9 steps"})
    dataset = prepared(tmp_path, new_graft(models), TEXT_ROWS)
    with pytest.raises(UserError, match=f"finetune.{key} could first act .* only 9 steps"):
        training_for_stage("finetune", settings, models, None, dataset, Progress())


def test_tied_head_stays_tied_through_export_and_takes_one_rate(tmp_path):
    graft = graft_with(tmp_path, finetune={"parts": ["projector", "head"]})
    before = graft.head.weight.detach().clone()
    trained(tmp_path, graft, lr=0.01)
    evaluated(tmp_path, graft, PERSONA_ROWS[:1])
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path / "export")
    assert exported.lm_head.weight is exported.get_input_embeddings().weight
    assert exported.lm_head.weight.equal(graft.head.weight.cpu())
    assert not before.equal(graft.head.weight)
    with pytest.raises(UserError, match="one matrix"):
        parts = ["projector", "head", "embeddings"]
        graft_with(tmp_path, finetune={"parts": parts, "part_lr": {"head": 1}})


def test_weight_decay_spares_norms_and_biases(tmp_path):
    def weights(decay):
        graft = graft_with(tmp_path, finetune={"parts": ["language"]}, family="gpt2", vision=None)
        trained(tmp_path, graft, TEXT_ROWS, budget="1 step", weight_decay=decay)
        return trainable(graft)

    without, decayed = weights(0), weights(9)
    moved = {name for name in without if not without[name].equal(decayed[name])}
    assert moved == {name for name in without if "ln_" not in name and "bias" not in name} != set()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dropout_acts_in_training_alone_and_follows_the_seed(tmp_path, family):
    def losses(dropout):
        graft = graft_with(tmp_path, family=family, vision=None)
        options = {"lr": 0, "dropout": dropout, "validation": {"rows": 1, "samples": 0}}
        training = new_training(tmp_path, graft, TEXT_ROWS, **options)
        return [x.loss for x in training.run()], training.progress.validations[3].loss

    (_, plain_validation), (steps, validation) = losses(0), losses(0.3)
    assert (len(set(steps)), validation) == (3, plain_validation)
    assert losses(0.3)[0] == steps


def test_bundle_of_the_first_format_opens_whole(tmp_path):
    save_bundle(graft := new_graft(base_models(tmp_path)), tmp_path / "bundle")
    manifest = json.loads((path := tmp_path / "bundle/manifest.json").read_text())
    keys = ("vision", "language", "image_size", "vision_layer", "precision", "has_adapter")
    path.write_text(json.dumps({key: manifest[key] for key in keys} | {"format_version": 1}))
    loaded = load_bundle(tmp_path / "bundle", local_device())
    torch.testing.assert_close(trainable(loaded), trainable(graft), rtol=0, atol=0)
