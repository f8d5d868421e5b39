"""Kills a run many times, and compares it with an unbroken one: `python tests/soak.py [KILLS]`."""

import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import conftest  # noqa: F401 (it turns telemetry off)

from workspaces import Workspace, wait_for


def weights(workspace):
    bundle = workspace.root / "artifacts/finetune"
    return {path.name: path.read_bytes() for path in bundle.rglob("*.safetensors")}


def soak(folder, num_kills, seed=0):
    """Returns how many of the kills left half a checkpoint behind."""
    num_steps, rng = 30 * (num_kills + 1), random.Random(seed)
    settings = {
        "finetune.budget": f"{num_steps} steps",
        "finetune.lora.dropout": 0.1,
        "finetune.checkpoint.every_steps": 3,
    }
    unbroken, broken = (Workspace(folder / name) for name in ("unbroken", "broken"))
    for workspace in (unbroken, broken):
        workspace.init("--data", workspace.questions, **settings).repro(
            "pretrain", "prepare@finetune"
        )
    unbroken.repro("finetune")

    def saves():
        return set(broken.root.glob("checkpoints/*/*.partial/projector.safetensors"))

    def newest():
        return max((int(x.name[5:]) for x in broken.root.glob("checkpoints/*/step-*")), default=0)

    num_torn = 0
    for kill in range(num_kills):
        target, process = newest() + rng.randint(1, 20), broken.start("dvc", "repro", "finetune")
        if kill % 5 == 4:  # While it starts.
            time.sleep(rng.uniform(0.5, 10))
        else:
            wait_for(lambda: process.poll() is not None or newest() >= target, pause=0.01)  # noqa: B023
            if kill % 2:
                time.sleep(rng.uniform(0, 0.2))
            else:
                wait_for(saves, pause=0)
        assert process.poll() is None, broken.log()
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        num_torn += bool(saves())

    broken.repro("finetune")
    assert "Resuming after step" in broken.output
    assert weights(broken) == weights(unbroken) != {}
    ((run, losses),), ((_, expected),) = (
        each.mlflow_runs("finetune") for each in (broken, unbroken)
    )
    assert run.info.status == "FINISHED"
    assert sorted((x.step, x.value) for x in losses) == sorted((x.step, x.value) for x in expected)
    return num_torn


if __name__ == "__main__":
    kills = int(sys.argv[1]) if sys.argv[1:] else 20
    with tempfile.TemporaryDirectory() as scratch:
        torn = soak(Path(scratch), kills)
    print(f"{kills} kills, {torn} during a save: bit-identical weights, and one whole MLflow run.")
