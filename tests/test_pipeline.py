"""One workspace through `dvc repro`, MLflow and Prefect. Each test leaves it as it found it."""

import json
import re
import shutil
import sqlite3
import subprocess
import time
from html.parser import HTMLParser
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest
from huggingface_hub import ModelCard
from mlflow import MlflowClient

import tiny
from servers import free_port
from workspaces import Workspace

PREPARE = ["prepare@pretrain", "prepare@finetune", "prepare@test"]
LAST_STAGES = ["merge", "evaluate", "export", "record"]
STAGES = ["snapshot", "tokenizer", *PREPARE, "pretrain", "finetune", *LAST_STAGES]

KINDS = ["colour", "yes or no"]
SCRIPT = "<script>document.title = 1</script><img src=x onerror=alert(1)> & so on"

STOCK_INFERENCE = """
import json, sys
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained("artifacts/export")
processor = AutoProcessor.from_pretrained("artifacts/export")
answers = []
for row in map(json.loads, open("reports/predictions.jsonl")):
    question = row["question"].removeprefix("<image>\\n")
    content = [{"type": "image", "path": row["images"][0]}, {"type": "text", "text": question}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
    )
    output = model.generate(**inputs)[0, inputs.input_ids.shape[1]:]
    answers.append(processor.decode(output, skip_special_tokens=True))
assert "vlgraft" not in sys.modules
print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    workspace = Workspace(folder, PREFECT_HOME=str(folder / "prefect"))
    rows = [json.loads(line) for line in workspace.questions.read_text().splitlines()]
    tiny.jsonl(workspace.questions, [x | {"kind": KINDS[n % 2]} for n, x in enumerate(rows)])
    workspace.init(
        "--data",
        workspace.questions,
        "--captions",
        workspace.captions,
        **{"model.precision": "fp32", "evaluate.by": "[kind]"},
    )
    assert workspace.repro() == STAGES
    workspace.first_output = workspace.output
    return workspace


def test_model_learns_to_look_at_the_image(workspace):
    scores = workspace.report("evaluate")
    assert scores["exact_match"] >= 0.9
    assert scores["exact_match_shuffled_images"] <= 0.65
    assert scores["exact_match_blank_images"] <= 0.65
    assert scores["exact_match_before_finetuning"] <= 0.65
    assert scores["questions"] == 24
    assert "The model uses the image" in workspace.first_output
    assert list(workspace.report("scores")["sets"]["test"]["breakdowns"]["kind"]) == KINDS


def test_terminal_shows_progress_and_a_summary_and_no_noise(workspace):
    output = workspace.first_output
    assert re.search(r"Finetune: 80/80 steps .* left, loss", output)
    assert re.search(r"(?s)Where the export will run.*vLLM: untested.*Pretrain:", output)
    assert re.search(r"(?s)exact match .*artifacts/export.*mlflow ui", output)
    assert not re.search(r"(?i)warn|\binfo\b|deepspeed|\[transformers\]|it/s|examples/s", output)


def test_stock_transformers_gives_the_reported_answers(workspace):
    answers = json.loads(workspace.run("python", "-c", STOCK_INFERENCE).splitlines()[-1])
    rows = workspace.predictions()
    assert answers == [row["prediction"] for row in rows]
    num_right = sum(answer == row["reference"] for answer, row in zip(answers, rows, strict=True))
    assert num_right / len(rows) == workspace.report("evaluate")["exact_match"]


def test_mlflow_has_settings_curves_and_the_bundle(workspace):
    client = MlflowClient(f"sqlite:///{workspace.root}/mlflow.db")
    experiment = client.get_experiment_by_name("vlgraft").experiment_id
    runs = client.search_runs([experiment], "tags.stage != 'pipeline'", order_by=["start_time"])[:7]
    assert [run.data.tags["stage"] for run in runs] == [
        *["prepare"] * 3,
        "pretrain",
        "finetune",
        "evaluate",
        "export",
    ]
    assert {run.info.status for run in runs} == {"FINISHED"}
    finetune = runs[4].info.run_id
    assert runs[4].data.params["finetune.lr"] == "0.01"
    for name in (
        "loss",
        "lr",
        "grad_norm",
        "rows_per_second",
        "tokens_per_second",
        "peak_memory_gb",
    ):
        history = client.get_metric_history(finetune, name)
        assert sorted(each.step for each in history) == list(range(1, 81))
        assert all(each.value > 0 for each in history)
    assert "bundle/adapter" in [each.path for each in client.list_artifacts(finetune, "bundle")]
    assert runs[5].data.metrics["exact_match"] == workspace.report("evaluate")["exact_match"]


def test_mlflow_has_the_report_and_a_table_of_predictions(workspace):
    client = MlflowClient(f"sqlite:///{workspace.root}/mlflow.db")
    runs = [workspace.mlflow_runs(stage)[0][0].info for stage in ("evaluate", "pipeline")]
    page = (workspace.root / "reports/report.html").read_text()
    assert [Path(run.artifact_uri, "report.html").read_text() for run in runs] == [page, page]
    table = client.load_table(runs[0].experiment_id, "predictions.json", [runs[0].run_id])
    assert list(table["prediction"]) == [row["prediction"] for row in workspace.predictions()]


def test_card_has_origins_and_scores_and_no_paths(workspace):
    card = ModelCard.load(workspace.root / "artifacts/export/README.md")
    revision = json.loads((workspace.root / "artifacts/snapshot/models.json").read_text())
    score = workspace.report("evaluate")["exact_match"]
    assert card.data.pipeline_tag == "image-text-to-text"
    for fact in (revision["vision"]["revision"], "| questions.jsonl | 96 |", "lr: 0.01"):
        assert fact in card.text
    assert f"| exact match | {score:.3f} |" in card.text
    assert str(workspace.folder) not in card.content


def test_named_sets_a_baseline_and_a_benchmark_join_the_report(workspace):
    data, before = workspace.folder / "data", (workspace.root / "params.yaml").read_text()
    tiny.picture(data / "new.png", 99, tiny.COLOURS["red"])
    captions = [{"image": x, "caption": SCRIPT, "by": SCRIPT} for x in ("new.png", "images/0.png")]
    row = {"image": str(data / "new.png"), "question": "What colour is it?", "answer": "red"}
    tiny.lmms_task(workspace.folder / "tasks", "colours", [row])
    shutil.copytree(workspace.root / "artifacts/export", workspace.folder / "rival")
    settings = {
        "sets.odd.source": tiny.jsonl(data / "odd.jsonl", captions),
        "sets.odd.by": "[bye]",
        "baseline.model": "../rival",
        "benchmarks": "{tasks: [colours], include: ../tasks}",
    }
    workspace.set(**{f"evaluate.{key}": value for key, value in settings.items()})
    assert 'odd.jsonl has no column "bye"' in workspace.run("dvc", "repro", fails=True)
    workspace.edit("bye", "by")
    assert workspace.repro() == ["snapshot", *PREPARE, "evaluate", "export", "record"]
    scores, output = workspace.report("evaluate"), workspace.output
    page = (workspace.root / "reports/report.html").read_text()
    card = (workspace.root / "artifacts/export/README.md").read_text()
    metrics = workspace.mlflow_runs("evaluate")[-1][0].data.metrics
    (workspace.root / "params.yaml").write_text(before)
    assert workspace.repro() == ["snapshot", "record"]

    assert ("| odd | odd.jsonl | 2 |" in card, str(data) in card) == (True, False)
    assert "odd: 2 rows, 2 images" in output
    assert "odd.jsonl, row 1: its image is also trained on" in output
    assert scores["exact_match_baseline"] == scores["exact_match"]
    assert (scores["odd/questions"], scores["odd/bleu"] < 0.1) == (2, True)
    assert metrics["benchmarks/colours/exact_match"] == 1
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(page)
    assert (texts.count(SCRIPT), "colours exact_match" in texts) == (3, True)
    assert not {"script", "link", "iframe"} & {tag for tag, _ in tags}
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert [each[:11] for each in sources] == ["data:image/"] * (1 + 24 + 2)


def test_plain_mlflow_ui_serves_the_runs(workspace):
    port = free_port()
    command = ["mlflow", "ui", "--port", str(port), "--workers", "1"]
    server = subprocess.Popen(command, cwd=workspace.root, env=workspace.environment)
    url = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name=vlgraft"
    reply = {}
    try:
        for _ in range(120):
            try:
                reply = json.load(urlopen(url, timeout=30))
                break
            except OSError:
                time.sleep(1)
    finally:
        for process in [*psutil.Process(server.pid).children(recursive=True), server]:
            process.kill()
        server.wait()
    assert reply["experiment"]["name"] == "vlgraft"


def test_checkpoints_of_finished_stages_are_cleared_away(workspace):
    assert not list(workspace.root.glob("checkpoints/*/step-*"))


def test_dvc_shows_metrics_and_plots(workspace):
    assert "exact_match_shuffled_images" in workspace.run("dvc", "metrics", "show")
    workspace.run("dvc", "plots", "show")
    page = (workspace.root / "dvc_plots/index.html").read_text()
    assert "pretrain_steps.csv" in page
    assert "finetune_steps.csv" in page


def test_nothing_reruns_for_no_change_or_a_change_of_hardware(workspace):
    assert workspace.repro() == ["snapshot"]
    before = (workspace.root / "params.yaml").read_text()
    changes = {"pack_length": 512, "zero_stage": 2, "offload": "optimizer"}
    workspace.set(**{f"hardware.{key}": value for key, value in changes.items()})
    workspace.set(**{"finetune.checkpoint.every_steps": 5, "pretrain.checkpoint.keep": 9})
    assert workspace.repro() == ["snapshot"]
    (workspace.root / "params.yaml").write_text(before)


def test_new_lr_reruns_later_stages_and_the_old_one_comes_from_the_cache(workspace):
    scores = workspace.report("evaluate")
    workspace.edit("lr: 0.01", "lr: 1e-4")
    assert workspace.repro() == ["snapshot", "finetune", *LAST_STAGES]
    assert workspace.report("evaluate") != scores
    workspace.edit("lr: 1e-4", "lr: 0.01")
    assert workspace.repro() == ["snapshot", "record"]
    assert workspace.report("evaluate") == scores


def test_edited_answer_prepares_again_but_does_not_pretrain_again(workspace):
    original = workspace.questions.read_text()
    workspace.questions.write_text(original.replace('"yes"', '"yes!"'))
    assert workspace.repro("pretrain") == ["snapshot", "prepare@pretrain"]
    workspace.questions.write_text(original)
    assert workspace.repro() == ["snapshot"]


def test_image_edited_mid_run_fails_the_stage_and_the_next_run_sees_it(workspace):
    image = workspace.folder / "data/images/0.png"
    original = image.read_bytes()
    tiny.picture(image, seed=99)
    output = workspace.run("python", "-m", "stages.prepare", "test", fails=True)
    assert "changed while the pipeline ran" in output
    assert workspace.repro("prepare@test") == ["snapshot", "prepare@test"]
    image.write_bytes(original)
    assert workspace.repro() == ["snapshot"]


def test_rejected_rows_reach_the_terminal_and_mlflow_even_when_the_stage_fails(workspace):
    original = workspace.questions.read_text()
    workspace.questions.write_text(original + (json.dumps(tiny.row("Q")) + "\n") * 3)
    output = workspace.run("dvc", "repro", "prepare@finetune", fails=True)
    workspace.questions.write_text(original)
    assert "3 of the 123 rows" in output
    assert "questions.jsonl, row 122: it has no assistant turn" in output
    client = MlflowClient(f"sqlite:///{workspace.root}/mlflow.db")
    experiment = client.get_experiment_by_name("vlgraft").experiment_id
    (run,) = client.search_runs([experiment], order_by=["start_time desc"], max_results=1)
    listed = json.loads(Path(run.info.artifact_uri, "rejected_finetune.json").read_text())
    assert (run.data.metrics["rejected"], [each["row"] for each in listed]) == (3, [120, 121, 122])
    assert workspace.repro() == ["snapshot"]


def test_settings_edited_mid_run_fail_the_next_stage(workspace):
    workspace.edit("lr: 0.01", "lr: 0.5")
    output = workspace.run(
        "env", "DVC_STAGE=finetune", "python", "-m", "stages.finetune", fails=True
    )
    workspace.edit("lr: 0.5", "lr: 0.01")
    assert "params.yaml has changed since `snapshot` ran" in output


def test_misspelt_key_stops_the_first_stage(workspace):
    workspace.edit("max_new_tokens", "max_new_token")
    output = workspace.run("dvc", "repro", fails=True)
    workspace.edit("max_new_token", "max_new_tokens")
    assert "Did you mean evaluate.max_new_tokens?" in output
    assert re.findall(r"Running stage '(.+)'", output) == ["snapshot"]


def test_flow_runs_the_same_graph_with_one_task_for_each_stage(workspace):
    output = workspace.run("vlgraft", "run", "--set", "evaluate.max_new_tokens=5")
    workspace.edit("max_new_tokens: 5", "max_new_tokens: 6")
    assert "Answering" in output
    assert "Finetune" not in output
    assert output.count("Scores on test") == 1
    with sqlite3.connect(workspace.folder / "prefect/prefect.db") as database:
        query = "select name, state_type, task_inputs from task_run"
        tasks = {name: rest for name, *rest in database.execute(query)}
    assert {name: state for name, (state, _) in tasks.items()} == dict.fromkeys(STAGES, "COMPLETED")
    assert len(json.loads(tasks["finetune"][1])["wait_for"]) == 2
    assert workspace.repro() == ["snapshot", "record"]


def test_failing_stage_fails_the_flow_with_its_message(workspace):
    workspace.questions.rename(moved := workspace.questions.with_suffix(".moved"))
    output = workspace.run("vlgraft", "run", fails=True)
    moved.rename(workspace.questions)
    assert "questions.jsonl is not a file" in output
    assert "failed to reproduce 'snapshot'" in output
    assert workspace.repro() == ["snapshot"]
