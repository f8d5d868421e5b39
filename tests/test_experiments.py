"""`experiments.yaml`, and trials through `vlgraft run NAME`."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from vlgraft.config.experiments import Experiment, read_entries, resolve
from vlgraft.config.params import parse_settings, with_values
from vlgraft.config.schema import Settings
from vlgraft.data.storage.local import find_local
from vlgraft.errors import UserError
from vlgraft.snapshot import check_images_suffice
from vlgraft.trials import trial_name
from workspaces import Workspace

ROOT = Path(__file__).parents[1]
SHIPPED = read_entries(ROOT / "experiments.yaml", Experiment)
PARAMS = "seed: 5\ndata: {finetune: {source: rows.json}}\nhardware: {num_devices: 2}\n"
EXPERIMENTS = """
methods:
  set:
    finetune.lr: auto
    finetune.objective: dro
    finetune.optimizer: sophia
    finetune.budget: 20 steps
    finetune.validation: {rows: 8, every_steps: 10, at_start: true}
profile:
  set: {finetune.profile_steps: 2}
scratch:
  until: finetune
  set:
    model.vision: null
    model.from_scratch: true
    model.train_tokenizer.vocab_size: 280
    data.pretrain.source: null
    data.finetune.source: ../data/chats.jsonl
    data.finetune.loss_on: all
    finetune.budget: 3 steps
"""


def resolved(folder, text, name):
    (folder / "experiments.yaml").write_text(text)
    params, until, _ = resolve(name, read_entries(folder / "experiments.yaml", Experiment), PARAMS)
    return parse_settings(params), until


def test_experiments_extend_each_other_or_the_defaults(tmp_path):
    text = """
a: {until: pretrain, set: {finetune.lr: 1e-5, finetune.batch_size: 3}}
b: {extends: a, set: {finetune.lr: 2e-5}}
c: {extends: defaults, set: {data.finetune.source: x}}
"""
    (b, until), (c, _) = resolved(tmp_path, text, "b"), resolved(tmp_path, text, "c")
    assert (b.seed, b.finetune.lr, b.finetune.batch_size, until) == (5, 2e-5, 3, "pretrain")
    assert c == Settings(data={"finetune": {"source": "x"}}, hardware={"num_devices": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("b: {}", "no experiment a"),
        ("a: {extends: b}\nb: {extends: a}", "a extends itself"),
        ("a: {set: {finetune.lrr: 1}}", "a: finetune.lrr .* mean finetune.lr"),
        ("a: {finetune.lr: 1}", "about, extends, until, set, sweep"),
        ("../a: {}", "cannot be a name"),
    ],
)
def test_bad_experiment_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        resolved(tmp_path, text, "a")


def test_file_in_another_encoding_is_named(tmp_path):
    (tmp_path / "experiments.yaml").write_text("a: {}", encoding="utf-16")
    with pytest.raises(UserError, match=r"experiments\.yaml is not UTF-8"):
        read_entries(tmp_path / "experiments.yaml", Experiment)


def test_no_two_runs_share_a_folder():
    values = ["a/b", "a b", "../..", "x" * 300, "x" * 301, 1, "1"]
    names = {trial_name("a", {"finetune.init_from": value}) for value in values}
    assert len(names) == len(values)
    assert all("/" not in name and len(name) < 120 for name in names)


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_experiment_has_valid_settings_and_data(tmp_path, name):
    params, _, search = resolve(name, SHIPPED, (ROOT / "params.yaml").read_text())
    settings = parse_settings(params)
    assert settings != parse_settings((ROOT / "params.yaml").read_text())
    for key, options in search.space.items() if search else ():
        values = options if isinstance(options, list) else [options.low, options.high]
        assert len(
            {parse_settings(with_values(params, {key: x})).model_dump_json() for x in values}
        ) == len(values)
    if settings.data.generator and not search:
        (tmp_path / "demo").mkdir()
        for script in ROOT.glob("demo/*.py"):
            (tmp_path / "demo" / script.name).write_text(script.read_text())
        subprocess.run([sys.executable, settings.data.generator], cwd=tmp_path, check=True)
        assert (tmp_path / settings.data.finetune.source).stat().st_size > 10_000


@pytest.mark.parametrize(
    ("settings", "with_images", "stage"),
    [
        ({}, ["finetune"], "pretrain"),
        ({"data": {}}, [], "finetune"),
        ({"finetune": {"parts": ["lora", "encoder"]}}, ["pretrain"], "finetune"),
        ({}, ["pretrain"], None),
        ({"pretrain": {"parts": ["lora"]}}, ["finetune"], None),
    ],
)
def test_projector_or_encoder_with_no_images_is_refused(settings, with_images, stage):
    settings = Settings(**{"data": {"pretrain": {"source": "rows"}}} | settings)
    if stage:
        with pytest.raises(UserError, match=f"data.{stage}.source has no images"):
            check_images_suffice(settings, with_images)
    else:
        assert check_images_suffice(settings, with_images) is None


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiments")
    workspace = Workspace(folder, PREFECT_HOME=str(folder / "prefect"))
    workspace.init("--data", workspace.questions, "--captions", workspace.captions)
    assert "llava-1.5" in (listed := workspace.run("vlgraft", "run", "--list"))
    assert "hard-focus" not in listed
    (workspace.root / "experiments.yaml").write_text(EXPERIMENTS)
    workspace.repro("pretrain")
    return workspace


def test_trial_reuses_the_parents_stages_and_logs_its_methods(workspace):
    params = (workspace.root / "params.yaml").read_text()
    output = workspace.run("vlgraft", "run", "methods")
    trial = workspace.root / "runs/methods"
    assert "Pretrain" not in output
    assert (workspace.root / "params.yaml").read_text() == params
    assert (trial / "artifacts/export/config.json").exists()
    assert not (workspace.root / "artifacts/export").exists()
    for everything in (workspace.root, workspace.root / "**/*.py"):
        names = [each.location for each in find_local(str(everything)).files]
        assert [name for name in names if name.endswith("/export.py")] == [
            str(workspace.root / "stages/export.py")
        ]

    ((run, losses),) = workspace.mlflow_runs("finetune")
    report = json.loads((trial / "reports/finetune.json").read_text())
    assert f"learning rate of {report['peak_lr']:g}" in output
    with (trial / "reports/finetune_steps.csv").open() as file:
        assert max(float(step["lr"]) for step in csv.DictReader(file)) == report["peak_lr"]
    assert (run.data.tags["trial"], len(losses)) == ("methods", 20)
    assert {"unclipped_share", "uniform_loss", "val_loss"} <= run.data.metrics.keys()
    files = Path(run.info.artifact_uri)
    assert files.is_relative_to(workspace.root / "mlruns")
    assert {path.name for path in files.glob("details/*")} == {
        "range_test.png",
        "row_weights.csv",
        "validations.jsonl",
    }
    assert sorted(int(path.stem[-7:]) for path in files.glob("samples-*")) == [0, 10, 20]


def test_profile_logs_its_trace_and_leaves_no_model(workspace):
    workspace.run("vlgraft", "run", "profile")
    trial, (run, _) = workspace.root / "runs/profile", workspace.mlflow_runs("finetune")[-1]
    names = {path.name for path in Path(run.info.artifact_uri).rglob("*")}
    assert {"trace.json.gz", "operations.txt"} <= names
    assert "bundle" not in names
    assert [path.name for path in (trial / "artifacts/finetune").iterdir()] == ["PROFILED"]
    assert not list(trial.glob("checkpoints/*/step-*"))
    assert "only profiled" in workspace.run("dvc", "repro", cwd=trial, fails=True)


def test_tokenizer_is_a_cached_stage_and_paths_may_leave_the_workspace(workspace):
    rows = [tiny.row(f"Is {x} the answer?", "the answer is 4") for x in range(40)]
    tiny.jsonl(workspace.folder / "data/chats.jsonl", rows)
    workspace.run("vlgraft", "run", "scratch")
    trial = workspace.root / "runs/scratch"
    assert not (trial / "artifacts/export").exists()
    words = json.loads((trial / "artifacts/finetune/tokenizer/tokenizer.json").read_text())
    assert "Ġanswer" in words["model"]["vocab"]
    params = (trial / "params.yaml").read_text()
    (trial / "params.yaml").write_text(params.replace("max_length: 2048", "max_length: 999"))
    output = workspace.run("dvc", "repro", "prepare@finetune", cwd=trial)
    assert "Running stage 'prepare@finetune'" in output
    assert "Running stage 'tokenizer'" not in output
    line = workspace.run(
        "vlgraft", "check", workspace.folder / "data/chats.jsonl", "--json", cwd=trial
    )
    assert json.loads(line.splitlines()[0])["supervised"][0].endswith(
        "Is 0 the answer?\nAssistant:\n"
    )
