"""MLflow runs in the workspace's own store, and on a server that comes and goes."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from mlflow import MlflowClient

from servers import free_port
from vlgraft.config.schema import Settings
from vlgraft.tracking import delivery
from vlgraft.tracking.outbox import waiting_journals
from vlgraft.tracking.run import tracked_run
from workspaces import Workspace, wait_for

LOG_A_RUN = """
from vlgraft.config.schema import Settings
from vlgraft.tracking.run import tracked_run

with tracked_run("prepare", Settings()):
    pass
"""


def test_moved_workspace_keeps_its_artifacts_to_itself(tmp_path):
    (tmp_path / "old").mkdir()
    subprocess.run([sys.executable, "-c", LOG_A_RUN], cwd=tmp_path / "old", check=True)
    (tmp_path / "old").rename(tmp_path / "new place")
    subprocess.run([sys.executable, "-c", LOG_A_RUN], cwd=tmp_path / "new place", check=True)
    assert not (tmp_path / "old").exists()
    assert len(list(tmp_path.glob("new place/mlruns/*/*/artifacts/settings.json"))) == 2


class Server:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.address = f"http://user:hunter2@127.0.0.1:{self.port}"
        self.start()

    def start(self):
        command = [
            sys.executable,
            "-m",
            "mlflow",
            "server",
            "--port",
            str(self.port),
            "--workers=1",
        ]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        environment = {k: v for k, v in os.environ.items() if k != "MLFLOW_TRACKING_URI"}
        environment["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
        self.process = psutil.Popen(command, cwd=self.folder, env=environment, **quiet)
        wait_for(self.answers, pause=0.5)

    def answers(self):
        with suppress(Exception):
            return MlflowClient(self.address).search_experiments()

    def each_process(self, action):
        for process in [*self.process.children(recursive=True), self.process]:
            getattr(process, action)()

    def runs(self):
        client = MlflowClient(self.address)
        runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
        return {
            run.info.run_name: (run, client.get_metric_history(run.info.run_id, "loss"))
            for run in runs
        }


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.each_process("kill")


@pytest.mark.parametrize("fault", ["suspend", "kill"])
def test_server_that_stops_at_step_3_gets_every_metric_later(
    tmp_path, server, monkeypatch, capsys, fault
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.address)
    monkeypatch.setattr(delivery, "SECONDS_BETWEEN_ROUNDS", 0.1)
    monkeypatch.setattr(delivery, "SECONDS_TO_FINISH", 1)
    with tracked_run("finetune", Settings(), fault) as run:
        for step in range(1, 251):
            run.log_metrics({"loss": 1 / step}, step)
            if step == 3:
                wait_for(lambda: not waiting_journals())
                server.each_process(fault)
    output = capsys.readouterr().out
    assert "Nothing is lost" in output
    assert "hunter2" not in output + "".join(
        x.read_text() for x in tmp_path.rglob("*") if x.is_file()
    )

    server.start() if fault == "kill" else server.each_process("resume")
    monkeypatch.setattr(delivery, "SECONDS_TO_FINISH", 120)
    delivery.Courier().close()
    run, losses = server.runs()[fault]
    assert (run.info.status, sorted(each.step for each in losses)) == ("FINISHED", [*range(1, 251)])
    assert not list(tmp_path.glob(".mlflow-outbox/*/*"))


def test_no_credential_is_written_anywhere_and_a_long_setting_is_logged_whole(tmp_path, server):
    secrets = {"MLFLOW_TRACKING_URI": server.address, "HF_TOKEN": "hunter2"}
    workspace = Workspace(tmp_path, AWS_SECRET_ACCESS_KEY="hunter2", **secrets)
    settings = {"finetune.budget": "2 steps", "data.finetune.prompt": "x" * 7000}
    workspace.init("--data", workspace.questions, **settings)
    workspace.set(**{"hardware.deepspeed.comet.api_key": "hunter2"})
    workspace.repro("finetune")
    (workspace.root / "params.yaml").unlink()
    assert "hunter2" not in workspace.output
    files = [x for root in (workspace.root, server.folder) for x in root.rglob("*") if x.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    run_id = server.runs()["finetune"][0].info.run_id
    (path,) = server.folder.glob(f"**/{run_id}/artifacts/settings.json")
    assert json.loads(path.read_text())["data"]["finetune"]["prompt"] == "x" * 7000
