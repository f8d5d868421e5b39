"""Search spaces, and sweeps through `vlgraft run` on real stages."""

import csv
import os
import re
import signal
import time

import pytest
from optuna.trial import TrialState

from vlgraft.config.experiments import Experiment, read_entries
from vlgraft.config.hardware import Hardware
from vlgraft.config.sweeps import Search
from vlgraft.errors import UserError
from vlgraft.sweep.process import device_slots
from vlgraft.sweep.study import Study
from workspaces import Workspace, wait_for

SPACE = {
    "a": {"low": 1e-5, "high": 1e-1, "log": True},
    "b": {"low": 1, "high": 4},
    "c": [["x"], ["x", "y"], None],
    "d": {"low": 0.0, "high": 1},
}
EXPERIMENTS = """
rates:
  set:
    finetune.budget: 150 steps
    finetune.validation: {rows: 8, every_steps: 5, samples: 0}
  sweep:
    sampler: grid
    prune: true
    space:
      finetune.lr: [0.003, 0.01, 1e-7, 1e30]
packs:
  set:
    seed: 1
    finetune.budget: 4 steps
    finetune.validation: {rows: 8, samples: 0}
  sweep: {sampler: grid, space: {hardware.pack_length: [1, 1024]}}
early:
  until: pretrain
  set: {pretrain.budget: 2 steps, pretrain.validation: {rows: 4, samples: 0}}
  sweep: {sampler: grid, space: {pretrain.lr: [0.01, 0.001]}}
blind:
  set: {finetune.validation: {rows: 0, every_steps: null, samples: 3}}
  sweep: {trials: 2, space: {finetune.lr: [1, 2]}}
"""


def points(folder, count, **search):
    """The next points of the study in that folder, which is opened anew for each."""
    found = []
    for _ in range(count):
        study = Study(Search(**{"space": SPACE} | search), folder, seed=0)
        if trial := study.next_trial():
            found.append(study.changes(trial.params))
            study.optuna.tell(trial, abs(found[-1]["d"] - 0.9))
    return found


@pytest.mark.parametrize("sampler", ["random", "sobol", "tpe"])
def test_sampler_starts_where_told_covers_each_range_and_never_repeats(tmp_path, sampler):
    options = {"sampler": sampler, "trials": 17, "start": [{"a": 0.01, "c": ["x", "y"]}]}
    found = points(tmp_path / "first", 18, **options)
    assert (len(found), found[0]["a"], found[0]["c"]) == (17, 0.01, ["x", "y"])
    assert len({each["d"] for each in found}) == 17
    assert all(type(x["b"]) is int and 1 <= x["b"] <= 4 and x["c"] in SPACE["c"] for x in found)
    assert 1e-5 <= min(each["a"] for each in found) < 1e-3
    assert points(tmp_path / "second", 5, **options) == found[:5]
    if sampler == "sobol":
        assert sorted(int(16 * each["d"]) for each in found[1:]) == list(range(16))
    if sampler == "tpe":
        assert sum(abs(each["d"] - 0.9) < 0.25 for each in found[-8:]) >= 6


def test_grid_has_each_point_once(tmp_path):
    found = points(tmp_path, 9, sampler="grid", space={"c": SPACE["c"], "d": [0, 1]})
    assert found == [{"c": c, "d": d} for c in SPACE["c"] for d in (0, 1)]


def test_interrupted_trial_comes_first_with_its_own_point(tmp_path):
    search = Search(space=SPACE, trials=2)
    first = Study(search, tmp_path, 0).next_trial()
    again = (study := Study(search, tmp_path, 0)).next_trial()
    assert (again.number, again.params) == (0, first.params)
    assert (study.next_trial().number, study.next_trial()) == (1, None)
    assert {each.state for each in study.optuna.trials} == {TrialState.RUNNING}


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ("{sampler: grid, space: {finetune.lr: {low: 1, high: 2}}}", "a grid needs a list"),
        ("{space: {finetune.lr: [1]}}", "needs a number of trials"),
        ("{trials: 2, space: {finetune.lrr: [1]}}", "mean finetune.lr"),
        ("{trials: 2, space: {finetune.lr: 3}}", "finetune.lr: each key needs a list, or"),
        ("{trials: 2, space: {finetune.lr: {low: 0, high: 1, log: true}}}", "starts above 0"),
        ("{trials: 2, space: {seed: [1, 2]}}", "no common validation loss"),
        ("{trials: 2, space: {finetune.lr: [1]}, start: [{finetune.lr: 2}]}", "outside the space"),
        ("{trials: 2, space: {hardware.num_devices: [1, 2]}}", "the same for all trials"),
        ("{trails: 2, space: {finetune.lr: [1]}}", "keys here are space, sampler, trials"),
    ],
)
def test_bad_search_is_named(tmp_path, sweep, message):
    (tmp_path / "experiments.yaml").write_text(f"a: {{sweep: {sweep}}}")
    with pytest.raises(UserError, match=message):
        read_entries(tmp_path / "experiments.yaml", Experiment)


def test_each_trial_gets_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,2")
    slots = {size: device_slots(Hardware(num_devices=size)) for size in (None, 2)}
    assert [x["CUDA_VISIBLE_DEVICES"] for x in slots[None]] == ["4", "5", "6", "7", "2"]
    assert [x["CUDA_VISIBLE_DEVICES"] for x in slots[2]] == ["4,5", "6,7"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweeps")
    workspace = Workspace(folder, PREFECT_HOME=str(folder / "prefect"), CUDA_VISIBLE_DEVICES="")
    workspace.init("--data", workspace.questions, "--captions", workspace.captions)
    (workspace.root / "experiments.yaml").write_text(EXPERIMENTS)
    return workspace


def ranking(workspace, name):
    (path,) = workspace.root.glob(f"runs/{name}/*/results/ranking.csv")
    return list(csv.DictReader(path.read_text().splitlines()))


def test_killed_sweep_goes_on_prunes_survives_a_failure_and_its_winner_is_adopted(workspace):
    sweep = workspace.start("vlgraft", "run", "rates")
    wait_for(lambda: list(workspace.root.glob("runs/rates/*/1,*/checkpoints/finetune-*")))
    os.killpg(
        sweep.pid, signal.SIGTERM
    )  # Prefect's temporary server ends too, so the flow lingers.
    wait_for(lambda: set(workspace.processes()) <= {sweep}, seconds=60)
    time.sleep(2)
    assert not list(workspace.root.glob("runs/rates/*/2,*"))
    sweep.kill()

    sweep = workspace.start("vlgraft", "run", "rates")
    wait_for(lambda: sweep.poll() is not None or list(workspace.root.glob("runs/rates/*/2,*")))
    assert sweep.poll() is None, workspace.log()
    os.killpg(sweep.pid, signal.SIGKILL)
    wait_for(lambda: not workspace.processes(), seconds=60)
    output = workspace.run("vlgraft", "run", "rates")
    assert re.findall(r"Trial (\d) of 4: finetune", output) == ["2", "3", "4"]
    assert re.search("Trial 4 of 4 failed, .* overflowed", output)
    rows = ranking(workspace, "rates")
    assert [row["state"] for row in rows] == ["done", "done", "pruned", "failed"]
    assert float(rows[0]["val_loss"]) < float(rows[1]["val_loss"])
    assert float(rows[0]["tokens_per_second"]) * float(rows[0]["peak_memory_gb"]) > 0

    assert (len(workspace.mlflow_runs("pretrain")), len(workspace.mlflow_runs("prepare"))) == (1, 2)
    assert not workspace.mlflow_runs("evaluate")
    ((parent, _),) = workspace.mlflow_runs("sweep")
    trials = [run for run, _ in workspace.mlflow_runs("pipeline")]
    assert {run.data.tags["mlflow.parentRunId"] for run in trials} == {parent.info.run_id}
    assert [run.info.status for run in trials] == ["FINISHED", "FINISHED", "KILLED", "FAILED"]
    assert [run.info.status for run, _ in workspace.mlflow_runs("finetune")][-2:] == [
        "KILLED",
        "FAILED",
    ]
    plots = {path.stem for path in workspace.root.glob(f"mlruns/*/{parent.info.run_id}/**/*.png")}
    assert plots == {"history", "importance", "parallel_coordinates"}
    pruned = workspace.root / rows[2]["folder"]
    assert "stages.finetune" not in (pruned / "dvc.lock").read_text()
    assert not (pruned / "artifacts/finetune/manifest.json").exists()

    comments = re.findall("#.*", (workspace.root / "params.yaml").read_text())
    assert "vlgraft adopt rates" in output
    assert "finetune.budget" in workspace.run("vlgraft", "adopt", "rates")
    assert re.findall("#.*", (workspace.root / "params.yaml").read_text()) == comments
    assert workspace.repro("finetune") == ["snapshot"]
    assert workspace.report("finetune")["val_loss"] == float(rows[0]["val_loss"])


def test_trials_run_side_by_side_share_stages_and_measure_hardware_anew(workspace):
    before = len(workspace.mlflow_runs("pretrain"))
    output = workspace.run("env", "CUDA_VISIBLE_DEVICES=8,9", "vlgraft", "run", "packs")
    assert output.index("Trial 2 of 2") < output.index("validation loss")
    assert len(workspace.mlflow_runs("pretrain")) == before + 1
    runs = [run for run, _ in workspace.mlflow_runs("finetune")[-2:]]
    assert {run.data.params["hardware.pack_length"] for run in runs} == {"1", "1024"}
    assert len({row["tokens_per_second"] for row in ranking(workspace, "packs")}) == 2


def test_data_that_changes_during_a_sweep_stops_it(workspace):
    (workspace.folder / "log").write_text("")
    original, sweep = workspace.questions.read_text(), workspace.start("vlgraft", "run", "early")
    wait_for(
        lambda: sweep.poll() is not None or list(workspace.root.glob("runs/early/*/study.log"))
    )
    workspace.questions.write_text(original.replace('"yes"', '"yes!"'))
    status = sweep.wait(300)
    workspace.questions.write_text(original)
    assert (status, "changed during the sweep" in workspace.log()) == (1, True)
    assert "not a finished sweep" in workspace.run("vlgraft", "adopt", "early", fails=True)


def test_sweep_with_no_validation_rows_is_refused(workspace):
    assert "never by the test split" in workspace.run("vlgraft", "run", "blind", fails=True)
