"""Real processes, at every ZeRO stage, against plain PyTorch on one row at a time."""

import math

import pytest
import torch
from datasets import load_from_disk

from helpers import base_models, new_graft, prepared
from ranks import RANKS, case, facts, run_cases, saved_weights, weights
from reference import RowByRow
from vlgraft.config.training import TrainSettings
from vlgraft.data.rows import read_rows
from vlgraft.data.steps import plan_dataset
from vlgraft.model.bundle import load_bundle, save_bundle
from vlgraft.model.device import local_device
from vlgraft.model.export import export_bundle

# Steps of 3, 3 and 1 of the 7 mixed rows: a rank gets only text, and a rank gets nothing.
STEPS = {"batch_size": 3, "budget": "1 epoch", "warmup": 0}
LORA = STEPS | {"lr": 0.5, "max_grad_norm": None, "lora": {"rank": 4, "alpha": 8}}
WHOLE = STEPS | {
    "lr": 0.5,
    "max_grad_norm": 0.5,
    "parts": ["projector", "language", "encoder"],
    "part_lr": {"encoder": 0.2},
}
ADAMW = LORA | {"lr": 0.01, "budget": "4 steps", "max_grad_norm": 0.5}
HARDWARE = {
    **{f"stage {stage}": {"zero_stage": stage} for stage in range(3)},
    "stage 0, many packs": {"pack_length": 1, "gradient_checkpointing": True},
    "stage 1, many packs": {"zero_stage": 1, "pack_length": 1},
    "stage 2, offloaded, many packs": {"offload": "optimizer", "pack_length": 1},
    "stage 3": {"zero_stage": 3},
    "stage 3, offloaded, many packs": {
        "offload": "parameters",
        "pack_length": 1,
        "gradient_checkpointing": True,
    },
}
# Saved halfway by the first on two ranks, and finished by the second on one rank, and then on two.
HANDOVERS = [(0, 2), (1, 0), (2, 3), (3, 1)]


def cases(ranks):
    found = {}
    for label, hardware in HARDWARE.items():
        for method, settings in {"lora": LORA, "whole": WHOLE}.items():
            found[f"{ranks} {method} {label}"] = case(
                settings, hardware, sgd=True, start="full" if method == "whole" else "lora"
            )
    for first, _ in HANDOVERS if ranks == RANKS[0] else ():
        found[f"unbroken {first}"] = case(ADAMW, {"zero_stage": first})
    for first, second in HANDOVERS:
        resume = f"unbroken {first} halfway"
        found[f"{ranks} resumed {first}"] = case(ADAMW, {"zero_stage": second}, resume=resume)
    for precision in ("bf16", "fp16") if ranks == RANKS[0] else ():
        for stage in (2, 3):
            found[f"{precision} {stage}"] = case(ADAMW, {"zero_stage": stage}, precision)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    models = base_models(folder, spare_tokens=4)
    for name in ("lora", "full"):
        graft = new_graft(models, lora=name == "lora")
        graft.projector.calibrate(torch.randn(50, 32))
        save_bundle(graft, folder / name)
    prepared(folder, graft)
    for ranks in RANKS:
        run_cases(folder, cases(ranks), ranks)
    return folder


@pytest.fixture(scope="module", params=["lora", "whole"])
def plain_sgd(request, folder):
    is_whole, dataset = request.param == "whole", load_from_disk(folder / "prepared_0")
    settings = WHOLE if is_whole else LORA
    graft = load_bundle(folder / ("full" if is_whole else "lora"), local_device())
    reference = RowByRow(graft, whole=is_whole)
    groups = [(list(reference.trainable.values()), settings["lr"])]
    groups += [(list(reference.tower.parameters()), 0.2)] if is_whole else []
    optimizer, steps = torch.optim.SGD([{"params": each} for each, _ in groups]), []
    plan = plan_dataset(dataset, TrainSettings(**STEPS), 0)
    for step, factor in zip(plan, [1, 0.75, 0.25], strict=True):
        for group, (_, peak) in zip(optimizer.param_groups, groups, strict=True):
            group["lr"] = peak * factor
        loss = reference.loss(read_rows(dataset, step))
        loss.backward()
        every = [each for group, _ in groups for each in group]
        norm = torch.nn.utils.clip_grad_norm_(every, settings["max_grad_norm"] or math.inf)
        optimizer.step()
        optimizer.zero_grad()
        steps.append(pytest.approx([loss.item(), norm.item()], rel=1e-4))
    return request.param, steps, weights(reference.projector, reference.language, reference.tower)


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("hardware", HARDWARE)
def test_update_is_that_of_plain_pytorch(folder, plain_sgd, hardware, ranks):
    method, steps, expected = plain_sgd
    result = folder / f"{ranks} {method} {hardware}"
    assert facts(result)["steps"] == steps
    torch.testing.assert_close(saved_weights(result), expected, rtol=0, atol=2e-5)


@pytest.mark.skipif(RANKS == [1], reason="needs two GPUs or none")
def test_under_zero_3_each_rank_loads_only_its_share(folder):
    assert facts(folder / "2 whole stage 3")["share_held"] == pytest.approx(0.5, abs=0.01)
    assert facts(folder / "2 whole stage 2")["share_held"] == 1


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("first", range(4))
def test_resume_on_other_ranks_and_another_stage_ends_as_the_unbroken_run(folder, first, ranks):
    unbroken, resumed = folder / "unbroken 0", folder / f"{ranks} resumed {first}"
    assert facts(resumed)["steps"] == [
        pytest.approx(x, rel=1e-4) for x in facts(unbroken)["steps"][2:]
    ]
    torch.testing.assert_close(saved_weights(resumed), saved_weights(unbroken), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["bf16 2", "bf16 3", "fp16 2", "fp16 3"])
def test_16_bits_follow_fp32_under_zero(folder, name):
    expected = [pytest.approx(step, rel=0.05) for step in facts(folder / "unbroken 0")["steps"]]
    assert (facts(folder / name)["steps"], facts(folder / name)["rotary"]) == (
        expected,
        "torch.float32",
    )


def test_whole_model_from_zero_3_exports(folder):
    assert (
        export_bundle(folder / f"{RANKS[0]} whole stage 3", folder / "export", local_device())
        < 1e-3
    )
