"""Trains cases on real ranks. A launch runs many, as starting takes longer than any of them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import torch
from datasets import load_from_disk

from helpers import local
from vlgraft.config.pretrained import BaseModels
from vlgraft.config.schema import Settings
from vlgraft.launch import RENDEZVOUS_VARIABLE, rank
from vlgraft.lifetime import leave_at_once
from vlgraft.model.bundle import load_bundle
from vlgraft.model.device import local_device
from vlgraft.model.weights import full_shape
from vlgraft.train.optimizers import OPTIMIZERS, Kind
from vlgraft.train.parts import graft_for_stage
from vlgraft.train.progress import Progress
from vlgraft.train.ranks import leave_ranks, summed
from vlgraft.train.session import Training

RANKS = [2, 1] if torch.cuda.device_count() != 1 else [1]
ADAMW = OPTIMIZERS["adamw"]


def case(finetune, hardware, precision="fp32", start="lora", model=None, **more):
    # Small weights would otherwise stay whole on every rank.
    raw = {"zero_optimization": {"stage3_param_persistence_threshold": 0}}
    settings = {"finetune": finetune, "hardware": hardware | {"deepspeed": raw}}
    settings["model"] = {"precision": precision} | (model or {})
    return {"settings": settings, "start": start, **more}


def run_cases(folder, cases, ranks):
    shared = {"WORLD_SIZE": str(ranks), RENDEZVOUS_VARIABLE: str(folder / f"meeting {ranks}")}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, folder, json.dumps(cases)],
            env=os.environ | shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(number)),
        )
        for number in range(ranks)
    ]
    try:
        for each in processes:
            assert each.wait(900) == 0
    finally:
        for each in processes:
            each.kill()


def facts(folder):
    return json.loads((folder / "facts.json").read_text())


def weights(projector, language, tower):
    towers = {f"tower.{name}": each for name, each in tower.named_parameters()}
    towers = {name: each for name, each in towers.items() if not name.startswith("tower.head.")}
    return dict(projector) | dict(language.named_parameters()) | towers


def saved_weights(folder):
    graft = load_bundle(folder, local_device())
    prompts = graft.soft_prompts.state_dict() if graft.soft_prompts else {}
    return weights(graft.projector.state_dict(), graft.language, graft.tower) | prompts


def _run(folder, name, case):
    settings = Settings(**case["settings"])
    sources = local(folder / "vision"), local(folder / "language")
    models = BaseModels(*sources, design=settings.model.design)
    graft = graft_for_stage("finetune", settings, models, folder / case["start"])
    tensors = list(graft.language.parameters())
    held = sum(getattr(each, "ds_tensor", each).numel() for each in tensors)
    share = held / sum(full_shape(each).numel() for each in tensors)

    sgd = Kind(lambda groups, _: torch.optim.SGD(groups))
    OPTIMIZERS["adamw"] = sgd if case.get("sgd") else ADAMW
    dataset, own = load_from_disk(folder / "prepared_0"), settings.training("finetune")
    training = Training(graft, dataset, own, settings.hardware, 0, folder / "features")
    if checkpoint := "resume" in case and folder / case["resume"]:
        training.progress = msgspec.convert(facts(checkpoint)["progress"], Progress, str_keys=True)
    results = []

    def save(target):
        training.save(target)
        rotary = str(graft.language.model.rotary_emb.inv_freq.dtype)
        found = {"steps": results, "share_held": share, "rotary": rotary}
        if rank() == 0:
            found["progress"] = training.progress
            (target / "facts.json").write_bytes(msgspec.json.encode(found))
        summed(0)

    for result in training.run(checkpoint):
        results.append([result.loss, result.grad_norm])
        if result.step == 2 and not case.get("sgd"):
            save(folder / f"{name} halfway")
    save(folder / name)


if __name__ == "__main__":
    for label, options in json.loads(sys.argv[2]).items():
        _run(Path(sys.argv[1]), label, options)
    leave_ranks()
    leave_at_once()
