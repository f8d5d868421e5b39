"""Real workspaces on tiny models, driven through the commands that users type."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from mlflow import MlflowClient

import tiny
from vlgraft.config.params import with_overrides
from vlgraft.launch import RANK_VARIABLES

SETTINGS = {
    "model.image_size": 16,
    "model.vision_layer": 1,
    "data.holdout.fraction": 0.2,
    "pretrain.batch_size": 8,
    "pretrain.budget": "2 epochs",
    "finetune.lr": 0.01,
    "finetune.batch_size": 16,
    "finetune.budget": "80 steps",
    "evaluate.max_new_tokens": 6,
}


def wait_for(condition, seconds=300, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


class Workspace:
    def __init__(self, folder, scripts=Path(sys.executable).parent, **environment):
        self.folder, self.root = folder, folder / "work space"
        # Training in this process sets these, and a user's shell has none.
        self.environment = {x: y for x, y in os.environ.items() if x not in RANK_VARIABLES}
        self.environment |= environment
        self.environment["PATH"] = f"{scripts}{os.pathsep}{os.environ['PATH']}"
        self.environment["DVC_SITE_CACHE_DIR"] = str(folder / "dvc-site")
        self.captions, self.questions = tiny.colour_data(folder / "data")
        tiny.language_model(folder / "language")
        tiny.vision_model(folder / "vision")

    def init(self, *arguments, **settings):
        pairs = [f"--set={key}={value}" for key, value in (SETTINGS | settings).items()]
        models = ["--vision", "vision", "--language", "language"]
        self.run("vlgraft", "init", self.root, *models, *pairs, *arguments, cwd=self.folder)
        return self

    def run(self, *command, cwd=None, fails=False):
        result = subprocess.run(
            command,
            cwd=cwd or self.root,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        assert bool(result.returncode) == fails, result.stdout
        assert "Traceback" not in result.stdout
        return result.stdout

    def repro(self, *arguments):
        """The stages that ran."""
        self.output = self.run("python", "-m", "dvc", "repro", *arguments)
        return re.findall(r"Running stage '(.+)'", self.output)

    def start(self, *command):
        """In the background, in a process group of its own."""
        with (self.folder / "log").open("a") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            return psutil.Popen(command, cwd=self.root, env=self.environment, **options)

    def processes(self):
        """All that work in the workspace or one of its trials."""
        found = []
        for each in psutil.process_iter():
            with suppress(psutil.Error):
                found += [each] * Path(each.cwd()).is_relative_to(self.root)
        return found

    def log(self):
        """What `start`'s commands have printed since the last call."""
        text = (self.folder / "log").read_text()
        (self.folder / "log").write_text("")
        assert "Traceback" not in text, text
        return text

    def set(self, **settings):
        path, pairs = self.root / "params.yaml", [f"{x}={y}" for x, y in settings.items()]
        path.write_text(with_overrides(path.read_text(), pairs))

    def mlflow_runs(self, stage):
        client = MlflowClient(f"sqlite:///{self.root}/mlflow.db")
        experiment = client.get_experiment_by_name("vlgraft").experiment_id
        runs = client.search_runs([experiment], f"tags.stage = '{stage}'", order_by=["start_time"])
        return [(run, client.get_metric_history(run.info.run_id, "loss")) for run in runs]

    def edit(self, old, new, name="params.yaml"):
        text = (self.root / name).read_text()
        assert text.count(old) == 1
        (self.root / name).write_text(text.replace(old, new))

    def predictions(self):
        lines = (self.root / "reports/predictions.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def report(self, name):
        return json.loads((self.root / f"reports/{name}.json").read_text())
