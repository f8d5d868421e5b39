"""The row of each pipeline run in MLflow, the model registry, and DVC's own experiments."""

import json

import pytest
from mlflow import MlflowClient

from workspaces import Workspace

PREDICT = """
import json, sys, mlflow, pandas
rows = [json.loads(line) for line in open("reports/predictions.jsonl")][:6]
prompts = [row["question"].removeprefix("<image>\\n") for row in rows]
images = [open(row["images"][0], "rb").read() for row in rows]
model = mlflow.pyfunc.load_model("models:/colours@champion")
answers = model.predict(pandas.DataFrame({"prompt": prompts, "image": images}))
print(json.dumps([answers, [row["prediction"] for row in rows]]))
"""
IDENTITY = {f"GIT_{x}_{y}": "test" for x in ("AUTHOR", "COMMITTER") for y in ("NAME", "EMAIL")}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("comparing"), **IDENTITY)
    settings = {"registry.name": "colours", "finetune.budget": "2 steps"}
    workspace.init("--data", workspace.questions, **settings)
    workspace.run("git", "add", ".")
    workspace.run("git", "commit", "--quiet", "--message", "Start")
    workspace.repro()
    workspace.client = MlflowClient(f"sqlite:///{workspace.root}/mlflow.db")
    return workspace


def champion(workspace):
    return int(workspace.client.get_registered_model("colours").aliases["champion"])


def test_row_has_settings_scores_origins_and_its_stages(workspace):
    ((row, _),), ((finetune, _),) = map(workspace.mlflow_runs, ("pipeline", "finetune"))
    assert row.data.params["finetune.budget"] == "2 steps"
    assert row.data.metrics["exact_match"] == workspace.report("evaluate")["exact_match"]
    assert row.data.metrics["finetune.loss"] == workspace.report("finetune")["loss"]
    tags = row.data.tags
    assert tags["mlflow.source.git.commit"] == workspace.run("git", "rev-parse", "HEAD").strip()
    assert tags["dvc.artifacts/export"] in (workspace.root / "dvc.lock").read_text()
    (dataset,) = workspace.client.get_run(row.info.run_id).inputs.dataset_inputs
    assert (dataset.dataset.name, dataset.tags[0].value) == ("questions.jsonl", "finetune")
    stages = [
        x for name in ("prepare", "finetune", "evaluate") for x, _ in workspace.mlflow_runs(name)
    ]
    assert {run.data.tags["mlflow.parentRunId"] for run in stages} == {row.info.run_id}
    assert finetune.data.metrics["system/system_memory_usage_megabytes"] > 0


def test_champion_moves_only_to_a_better_model_on_the_same_test_data(workspace):
    assert champion(workspace) == 1
    workspace.run("dvc", "exp", "run", "--name", "longer", "-S", "finetune.budget=80 steps")
    assert (champion(workspace), workspace.report("evaluate")["exact_match"] >= 0.9) == (2, True)
    assert "80 steps" in workspace.run("dvc", "params", "diff")
    answers, expected = json.loads(workspace.run("python", "-c", PREDICT).splitlines()[-1])
    assert answers == expected

    workspace.set(**{"finetune.budget": "2 steps"})
    assert workspace.repro() == ["snapshot", "record"]
    assert "version 1 of colours. Version 2 stays champion" in workspace.output
    first, _, restored = (run for run, _ in workspace.mlflow_runs("pipeline"))
    assert restored.data.metrics == first.data.metrics
    trained_in = workspace.mlflow_runs("finetune")[0][0].info.run_id
    assert restored.data.tags["finetune_run_id"] == trained_in

    workspace.client.set_registered_model_alias("colours", "champion", 1)
    workspace.client.set_model_version_tag("colours", 1, "test_data", "other")
    workspace.set(**{"finetune.budget": "80 steps"})
    workspace.repro()
    assert (champion(workspace), "other test data" in workspace.output) == (1, True)


def test_queued_dvc_experiment_reports_to_the_workspace(workspace):
    queue = ["--queue", "--name", "queued", "-S", "finetune.budget=3 steps"]
    workspace.run("dvc", "exp", "run", *queue, "-S", "registry.name=null")
    workspace.run("dvc", "exp", "run", "--run-all")
    table = workspace.run("dvc", "exp", "show", "--csv")
    (line,) = (each for each in table.splitlines() if each.startswith("queued"))
    assert "exact_match" in table
    assert "3 steps" in line
    row = workspace.mlflow_runs("pipeline")[-1][0]
    assert (row.data.tags["dvc_experiment"], row.data.params["finetune.budget"]) == (
        "queued",
        "3 steps",
    )
    assert (workspace.root / "mlruns/1" / row.info.run_id / "artifacts/settings.json").exists()
