"""Each optimizer and objective through DeepSpeed on two ranks: its result, and resuming it."""

from functools import partial

import msgspec
import pytest
import torch
from datasets import load_from_disk
from schedulefree import AdamWScheduleFree
from transformers.optimization import Adafactor

import plain_methods as plain
from helpers import PERSONA_ROWS, base_models, new_graft, prepared
from ranks import RANKS, case, facts, run_cases, saved_weights, weights
from reference import RowByRow
from vlgraft.config.training import TrainSettings
from vlgraft.data.rows import read_rows
from vlgraft.data.steps import plan_dataset, validation_rows
from vlgraft.model.bundle import load_bundle, save_bundle
from vlgraft.model.device import local_device
from vlgraft.train.progress import StepResult

LR, DECAY, CLIP = 0.01, 0.5, 0.5
# A large epsilon, or AdamW would blow rounding up wherever a gradient is near 0.
COMMON = {"lr": LR, "batch_size": 4, "budget": "4 steps", "warmup": 0, "schedule": "constant"}
COMMON |= {"max_grad_norm": CLIP, "weight_decay": DECAY, "eps": 1e-5}
COMMON |= {"validation": {"rows": 1, "every_steps": 1, "samples": 1}}
PROMPTS = {"soft_prompts": 3, "soft_prompt_length": 2}
METHODS = {
    "adamw": ({"betas": (0.8, 0.9)}, (0, 2)),
    "adafactor": ({"optimizer": "adafactor", "eps": 1e-12}, (0,)),
    "schedule_free": ({"optimizer": "schedule_free"}, (0, 1, 2)),
    "sophia": (
        {"optimizer": "sophia", "eps": None, "sophia": {"rho": 3, "every_steps": 1}},
        (0, 1, 2, 3),
    ),
    "rank": ({"objective": "rank", "rank": {"fraction": 0.5, "portion": 1}}, (0, 3)),
    "dro": ({"objective": "dro", "dro": {"kl_reg": 0.5}}, (0, 2, 3)),
    "prompts": ({"parts": ["projector", "lora", "soft_prompts"]}, (0, 3)),
}
CASES = [(method, stage) for method, (_, stages) in METHODS.items() for stage in stages]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    graft = new_graft(base_models(folder, spare_tokens=4, design=PROMPTS))
    graft.projector.calibrate(torch.randn(50, 32))
    save_bundle(graft, folder / "lora")
    graft.add_soft_prompts()
    save_bundle(graft, folder / "prompts")
    prepared(folder, graft, PERSONA_ROWS)
    cases = {}
    for method, stage in CASES:
        settings = COMMON | METHODS[method][0] | {"lora": {"rank": 4, "alpha": 8}}
        hardware = {"zero_stage": stage} | ({"pack_length": 1} if stage != 1 else {})
        more = {"start": "prompts", "model": PROMPTS} if method == "prompts" else {}
        name = f"{method} {stage}"
        cases[name] = case(settings, hardware, **more)
        cases[f"{name} resumed"] = cases[name] | {"resume": f"{name} halfway"}
    run_cases(folder, cases, RANKS[0])
    return folder


def plain_run(folder, method):
    graft = load_bundle(folder / ("prompts" if method == "prompts" else "lora"), local_device())
    model, dataset = RowByRow(graft), load_from_disk(folder / "prepared_0")
    prompts = dict(graft.soft_prompts.named_parameters()) if graft.soft_prompts else {}
    every = [*model.trainable.values(), *prompts.values()]
    groups = [
        {"params": [each for each in every if each.ndim > 1], "weight_decay": DECAY},
        {"params": [each for each in every if each.ndim == 1], "weight_decay": 0},
    ]
    adamw = partial(torch.optim.AdamW, groups, LR, (0.9, 0.95), 1e-5)
    optimizer = {
        "adamw": lambda: torch.optim.AdamW(groups, LR, (0.8, 0.9), 1e-5),
        "adafactor": lambda: Adafactor(
            groups, LR, (1e-12, 0), scale_parameter=False, relative_step=False
        ),
        "schedule_free": lambda: AdamWScheduleFree(groups, LR, (0.9, 0.95), 1e-5),
        "sophia": lambda: plain.Sophia(every, LR, DECAY, rho=3),
    }.get(method, adamw)()
    objective = {
        "rank": partial(plain.rank_loss, model, fraction=0.5, portion=1),
        "dro": partial(plain.dro_loss, model, kl_reg=0.5),
        "prompts": partial(plain.prompt_loss, model, prompts),
    }.get(method, model.loss)

    settings, steps, shares = TrainSettings(**COMMON), [], []
    for number, step in enumerate(plan_dataset(dataset, settings, 0), start=1):
        getattr(optimizer, "train", lambda: None)()
        loss = objective(rows := read_rows(dataset, step))
        for weight, gradient in zip(every, torch.autograd.grad(loss, every), strict=True):
            weight.grad = gradient
        steps.append([loss.item(), torch.nn.utils.clip_grad_norm_(every, CLIP).item()])
        optimizer.step()
        if method == "sophia":
            shares.append(optimizer.estimate(model, rows, number))
    getattr(optimizer, "eval", lambda: None)()

    held_back = read_rows(dataset, validation_rows(dataset, settings, 0))
    if prompts:
        (row,) = plain.exchanges(held_back)
        chosen = prompts["vectors"][plain.prompt_scores(model, prompts, [row]).argmax()]
        final_loss = torch.nn.functional.cross_entropy(*model.predictions(row, chosen)[:2])
    else:
        final_loss = model.loss(held_back)
    found = weights(model.projector, model.language, model.tower) | prompts
    return steps, found, final_loss.item(), shares


@pytest.mark.parametrize(("method", "stage"), CASES)
def test_matches_a_plain_single_process(folder, method, stage):
    steps, expected, validation_loss, shares = plain_run(folder, method)
    found = facts(folder / f"{method} {stage}")
    assert found["steps"] == [pytest.approx(step, rel=2e-4) for step in steps]
    torch.testing.assert_close(
        saved_weights(folder / f"{method} {stage}"), expected, rtol=0, atol=2e-4
    )
    assert found["progress"]["validations"]["4"]["loss"] == pytest.approx(validation_loss, 2e-4)
    if shares:
        results = msgspec.convert(found["progress"]["steps"], list[StepResult])
        logged = [step.extras["unclipped_share"] for step in results]
        assert logged == pytest.approx(shares, abs=0.01)
        assert 0.1 < shares[-1] < 0.9  # Or one side of the clipping would go untested.


@pytest.mark.parametrize(("method", "stage"), CASES)
def test_resumes_exactly(folder, method, stage):
    unbroken, resumed = folder / f"{method} {stage}", folder / f"{method} {stage} resumed"
    assert facts(resumed)["steps"] == facts(unbroken)["steps"][2:]
    assert facts(resumed)["progress"]["validations"] == facts(unbroken)["progress"]["validations"]
    torch.testing.assert_close(saved_weights(resumed), saved_weights(unbroken), rtol=0, atol=0)
    for ledger in unbroken.glob("resume/*.npy"):
        assert ledger.read_bytes() == (resumed / "resume" / ledger.name).read_bytes()
