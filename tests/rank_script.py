"""One rank of `test_zero.py`. It runs many cases, as starting takes longer than any of them."""

import json
import sys
from pathlib import Path

import torch
from datasets import load_from_disk

from helpers import local
from vlgraft.config.pretrained import BaseModels
from vlgraft.config.schema import Settings
from vlgraft.launch import rank
from vlgraft.model.weights import full_shape
from vlgraft.train import session
from vlgraft.train.engine import adamw
from vlgraft.train.parts import graft_for_stage
from vlgraft.train.ranks import leave_ranks, summed


def sgd(model, settings):
    groups = adamw(model, settings).param_groups
    return torch.optim.SGD([{key: each[key] for key in ("params", "peak_lr")} for each in groups])


def run(folder, name, case):
    settings = Settings(**case["settings"])
    models = BaseModels(local(folder / "vision"), local(folder / "language"))
    graft = graft_for_stage("finetune", settings, models, folder / settings.finetune.language)
    weights = list(graft.language.parameters())
    held = sum(getattr(each, "ds_tensor", each).numel() for each in weights)
    share = held / sum(full_shape(each).numel() for each in weights)

    session.adamw = sgd if case.get("sgd") else adamw
    dataset = load_from_disk(folder / "prepared_0")
    training = session.Training(
        graft, dataset, settings.finetune, settings.hardware, 0, folder / "features"
    )
    results = []
    for result in training.run(*([folder / case["resume"], 2] if "resume" in case else [])):
        results.append([result.loss, result.grad_norm])
        if result.step == 2 and not case.get("sgd"):
            training.save(folder / f"{name} halfway", with_optimizer=True)
    training.save(folder / name, with_optimizer=False)
    rotary = graft.language.model.rotary_emb.inv_freq.dtype
    if rank() == 0:
        facts = {"steps": results, "share_held": share, "rotary": str(rotary)}
        (folder / name / "facts.json").write_text(json.dumps(facts))
    summed(0)


if __name__ == "__main__":
    for name, case in json.loads(sys.argv[2]).items():
        run(Path(sys.argv[1]), name, case)
    leave_ranks()
