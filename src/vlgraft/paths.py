"""Where things lie in a workspace. Commands run from its root, so every path is relative."""

from pathlib import Path

PARAMS = Path("params.yaml")
EXPERIMENTS = Path("experiments.yaml")
TRIALS = Path("runs")
MLFLOW_STORE = Path("mlflow.db")
MLFLOW_FILES = Path("mlruns")

ARTIFACTS = Path("artifacts")
SNAPSHOT = ARTIFACTS / "snapshot"
TOKENIZER = ARTIFACTS / "tokenizer"
PREPARED = ARTIFACTS / "prepare"
EXPORT = ARTIFACTS / "export"

CHECKPOINTS = Path("checkpoints")
RESUME = "resume"  # The folder of a checkpoint that is no part of its bundle.
MLFLOW_OUTBOX = Path(".mlflow-outbox")

REPORTS = Path("reports")
PREDICTIONS = REPORTS / "predictions.jsonl"

# Caches only: deleting them costs time and changes no result.
CACHE = Path(".vlgraft")
NODES = CACHE / "nodes.json"
FEATURE_CACHE = CACHE / "features"


def trial_name() -> str | None:
    """If this workspace is one."""
    here = Path.cwd()
    return here.name if here.parent.name == TRIALS.name and MLFLOW_STORE.is_symlink() else None


def details(stage: str) -> Path:
    return REPORTS / f"{stage}_details"


def report(name: str) -> Path:
    return REPORTS / f"{name}.json"
