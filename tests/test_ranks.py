"""Two processes under DeepSpeed's launcher give the result of one."""

import csv

import pytest
import torch

import tiny
from workspaces import Workspace


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs or none")
def test_two_ranks_train_as_one_does(tmp_path):
    workspace = Workspace(tmp_path, CXX="no-compiler-here")
    # Steps of three rows and then one: a rank gets only text, and a rank gets nothing.
    rows = [tiny.row("What?", "red " * (1 + 13 * i), image=f"images/{i}.png") for i in range(2)]
    rows += [tiny.row("Is it red?", "no"), tiny.row("Count.", "0 1 2 3 4 5 6 7 8 9")]
    data = tiny.jsonl(tmp_path / "data/few.jsonl", rows)
    settings = {"finetune.batch_size": 3, "finetune.budget": "3 epochs", "model.precision": "fp32"}
    workspace.init("--data", data, "--test", workspace.questions, **settings)

    def curves():
        with (workspace.root / "reports/finetune_steps.csv").open() as file:
            return [
                float(step[key]) for step in csv.DictReader(file) for key in ("loss", "grad_norm")
            ]

    workspace.edit("num_devices: null", "num_devices: 1")
    workspace.repro("finetune")
    alone = curves()
    workspace.edit("num_devices: 1", "num_devices: 2")
    workspace.edit(
        "    from stages.training",
        '    print("a rank")\n    from stages.training',
        "stages/finetune.py",
    )
    assert workspace.repro("finetune") == ["snapshot", "finetune"]
    assert workspace.output.count("a rank") == 2
    assert len(alone) == 12
    assert curves() == pytest.approx(alone, rel=1e-4)
