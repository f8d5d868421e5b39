"""Where things lie in a workspace. Commands run from its root, so every path is relative."""

import os
from pathlib import Path

from vlgraft.errors import UserError

PARAMS = Path("params.yaml")
EXPERIMENTS = Path("experiments.yaml")
SCHEDULES = Path("schedules.yaml")
TRIALS = Path("runs")
MLFLOW_STORE = Path("mlflow.db")
MLFLOW_FILES = Path("mlruns")

ARTIFACTS = Path("artifacts")
SNAPSHOT = ARTIFACTS / "snapshot"
SETTINGS = SNAPSHOT / "settings.json"
SOURCES = SNAPSHOT / "sources.json"
TOKENIZER = ARTIFACTS / "tokenizer"
PREPARED = ARTIFACTS / "prepare"
MERGED = ARTIFACTS / "merged"
EXPORT = ARTIFACTS / "export"

CHECKPOINTS = Path("checkpoints")
RESUME = "resume"  # The folder of a checkpoint that is no part of its bundle.
MLFLOW_OUTBOX = Path(".mlflow-outbox")

REPORTS = Path("reports")
PREDICTIONS = REPORTS / "predictions.jsonl"
SCORES = REPORTS / "scores.json"
REPORT_PAGE = REPORTS / "report.html"

# Caches only: deleting them costs time and changes no result.
CACHE = Path(".vlgraft")
NODES = CACHE / "nodes.json"
SERVERS = CACHE / "servers.json"
RUN_LOCK = CACHE / "run.lock"
FEATURE_CACHE = CACHE / "features"

# About the run that is under way, or the last. Unlike the caches, each trial has its own.
EVENTS = Path(".dvc/tmp/vlgraft-events.jsonl")
ATTEMPT = Path(".dvc/tmp/vlgraft-attempt")
LAST_RUN = Path(".dvc/tmp/vlgraft-mlflow-run.json")


def home() -> Path:
    """The workspace. A queued DVC experiment runs in a copy of it, which is then deleted."""
    return Path(os.environ.get("DVC_ROOT", "."))


def trial_name() -> str | None:
    """If this workspace is one."""
    trials = MLFLOW_STORE.resolve().parent / TRIALS
    return str(Path.cwd().relative_to(trials)) if Path.cwd().is_relative_to(trials) else None


def check_is_export(folder: Path) -> None:
    """transformers would take the name of a missing folder for a Hub id."""
    if not any((folder / name).is_file() for name in ("config.json", "extras.json")):
        raise UserError(f"There is no model in {folder}. Run `dvc repro`, or name an export.")


def prepared(split: str) -> Path:
    """Named test sets lie inside the main one, so that they are outputs of its stage."""
    return PREPARED / "test" / split if "." in split else PREPARED / split


def curves(stage: str) -> Path:
    return REPORTS / f"{stage}_steps.csv"


def details(stage: str) -> Path:
    return REPORTS / f"{stage}_details"


def report(name: str) -> Path:
    return REPORTS / f"{name}.json"
