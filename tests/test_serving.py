"""`vlgraft serve` with a real Prefect server: schedules, retries, cancelling and overlaps."""

import os
import re
import signal
from contextlib import suppress

import boto3
import psutil
import pytest
import requests

from servers import s3_server
from workspaces import Workspace, wait_for

SCHEDULES = """
often: {interval_minutes: 0.25, experiment: data}
never: {cron: 0 0 1 1 *, timezone: Europe/Paris, set: {finetune.lr: 1e-3}}
"""
EXPERIMENTS = """
data: {until: finetune, set: {data.finetune.source: "s3://rows/set/", finetune.budget: 2 steps}}
long: {until: finetune, set: {finetune.budget: 100000 steps, finetune.checkpoint.every_steps: 20}}
"""


class Served:
    def __init__(self, workspace):
        self.workspace, self.process = workspace, workspace.start("vlgraft", "serve")
        log = workspace.folder / "log"
        wait_for(lambda: "Serving" in log.read_text() or self.process.poll() is not None)
        self.prefect, self.mlflow = re.findall(r"http://127\.0\.0\.1:\d+", workspace.log())
        wait_for(lambda: len(self.deployments()) >= 2, pause=0.5)

    def call(self, path, body=None, method="POST"):
        reply = requests.request(method, f"{self.prefect}/api/{path}", json=body, timeout=60)
        reply.raise_for_status()
        return reply.json() if reply.content else None

    def deployments(self):
        flows = {each["id"]: each["name"] for each in self.call("flows/filter")}
        found = self.call("deployments/filter")
        return {
            x["name"].partition(next(t for t in x["tags"] if t != "schedules.yaml"))[2]
            or flows[x["flow_id"]]: x
            for x in found
        }

    def start(self, **parameters):
        path = f"deployments/{self.deployments()['vlgraft']['id']}/create_flow_run"
        return self.call(path, {"parameters": parameters})["id"]

    def state(self, run):
        return self.call(f"flow_runs/{run}", method="GET")["state_type"]

    def end_of(self, run):
        wait_for(
            lambda: self.state(run) in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED"), pause=1
        )
        return self.state(run)

    def of_run(self, kind, run):
        by_run = {"flow_run_id": {"any_": [run]}}
        return self.call(f"{kind}/filter", {kind: by_run})

    def logs(self, run):
        return "\n".join(each["message"] for each in self.of_run("logs", run))

    def stop(self):
        family = self.process.children(recursive=True)
        self.process.terminate()
        self.process.wait(60)
        return psutil.wait_procs(family, timeout=30)[1]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    with s3_server() as address:
        options = {"AWS_ENDPOINT_URL": address, "PREFECT_RUNNER_POLL_FREQUENCY": "2"}
        workspace = Workspace(folder, PREFECT_HOME=str(folder / "prefect"), **options)
        workspace.bucket = boto3.client("s3", "us-east-1", endpoint_url=address)
        workspace.bucket.create_bucket(Bucket="rows")
        workspace.bucket.upload_file(workspace.questions, "rows", "set/first.jsonl")
        images = {"data.finetune.images": workspace.questions.parent}
        workspace.init("--data", workspace.questions, **images)
        (workspace.root / "experiments.yaml").write_text(EXPERIMENTS)
        (workspace.root / "schedules.yaml").write_text(SCHEDULES)
        try:
            yield Served(workspace)
        finally:
            for each in workspace.processes():
                with suppress(psutil.Error):
                    each.kill()


def trainers(workspace):
    with suppress(psutil.Error):
        return [x for x in workspace.processes() if x.cmdline()[1:3] == ["-m", "stages.finetune"]]


def test_schedule_fires_and_trains_only_when_s3_has_something_new(served):
    workspace = served.workspace
    often = wait_for(lambda: served.deployments().get("-often"), pause=0.5)

    def completed():
        wanted = {
            "deployment_id": {"any_": [often["id"]]},
            "state": {"type": {"any_": ["COMPLETED"]}},
        }
        return served.call("flow_runs/count", {"flow_runs": wanted})

    wait_for(lambda: completed() >= 2, pause=1)
    assert len(workspace.mlflow_runs("finetune")) == 1
    workspace.bucket.upload_file(workspace.captions, "rows", "set/second.jsonl")
    wait_for(lambda: len(workspace.mlflow_runs("pipeline")) == 2, pause=2)
    served.call(f"deployments/{often['id']}", method="DELETE")
    assert len(workspace.mlflow_runs("finetune")) == 2


def test_servers_listen_on_loopback_only(served):
    sockets = [
        x
        for each in served.process.children(recursive=True)
        if each.is_running()
        for x in each.net_connections()
    ]
    assert {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert requests.get(f"{served.mlflow}/health", timeout=60).ok


def test_run_from_the_form_shows_logs_progress_and_a_summary_and_keeps_params(served):
    params = (served.workspace.root / "params.yaml").read_text()
    run = served.start(overrides=["finetune.budget=5 steps"])
    assert served.end_of(run) == "COMPLETED", served.logs(run)
    assert (served.workspace.root / "params.yaml").read_text() == params
    assert "Step 5 of 5" in served.logs(run)
    artifacts = {each["type"]: each["data"] for each in served.of_run("artifacts", run)}
    row = served.workspace.mlflow_runs("pipeline")[-1][0].info
    assert artifacts["progress"] == 100
    assert (
        f"{served.mlflow}/#/experiments/{row.experiment_id}/runs/{row.run_id}"
        in artifacts["markdown"]
    )
    assert "| tokenizer | restored from the cache |" in artifacts["markdown"]
    assert "| finetune | ran |" in artifacts["markdown"]


def test_bad_settings_do_not_retry(served):
    run = served.start(experiment="long", overrides=["model.vision_layer=9"])
    assert served.end_of(run) == "FAILED"
    assert served.logs(run).count("model.vision_layer cannot be 9") == 1
    assert {each["run_count"] for each in served.of_run("task_runs", run)} == {1}


def test_killed_trainer_resumes_an_overlap_waits_and_cancel_stops_the_trainer(served):
    workspace, run = served.workspace, served.start(experiment="long")
    wait_for(lambda: list(workspace.root.glob("runs/long/checkpoints/*/step-*")), pause=0.5)
    second = served.start(overrides=["finetune.budget=5 steps"])
    wait_for(lambda: trainers(workspace))[0].kill()
    wait_for(lambda: "Resuming after step" in served.logs(run), pause=1)
    wait_for(lambda: "Waiting for another run" in served.logs(second), pause=1)
    assert (served.state(second), served.of_run("task_runs", second)) == ("RUNNING", [])

    served.call(f"flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
    assert served.end_of(run) == "CANCELLED"
    wait_for(lambda: trainers(workspace) == [], seconds=60)
    assert served.end_of(second) == "COMPLETED"


def test_training_outlasts_the_server_and_a_restart_keeps_schedules_made_in_the_ui(served):
    workspace, path = (
        served.workspace,
        f"deployments/{served.deployments()['vlgraft']['id']}/schedules",
    )
    served.call(path, [{"schedule": {"cron": "0 0 2 2 *"}, "active": True}])

    def newest():
        return max(int(x.name[5:]) for x in workspace.root.glob("runs/long/checkpoints/*/step-*"))

    before, flow = newest(), workspace.start("vlgraft", "run", "long")
    wait_for(lambda: newest() > before)
    running = served.call(
        "flow_runs/filter", {"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}}
    )
    assert [each["parameters"].get("experiment") for each in running].count("long") == 1
    assert served.stop() == []
    (workspace.root / "schedules.yaml").unlink()
    again, before = Served(workspace), newest()
    wait_for(lambda: newest() > before + 40)
    assert flow.poll() is None
    os.kill(flow.pid, signal.SIGKILL)
    wait_for(lambda: trainers(workspace) == [], seconds=60)
    assert set(again.deployments()) == {"vlgraft", ".sweep"}
    assert [(x["schedule"]["cron"], x["active"]) for x in again.call(path, method="GET")] == [
        ("0 0 2 2 *", True)
    ]
    again.process.kill()
    wait_for(lambda: not workspace.processes(), seconds=60)
