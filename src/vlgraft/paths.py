"""Where things lie in a workspace. Commands run from its root, so every path is relative."""

from pathlib import Path

PARAMS = Path("params.yaml")
MLFLOW_STORE = Path("mlflow.db")

ARTIFACTS = Path("artifacts")
SNAPSHOT = ARTIFACTS / "snapshot"
PREPARED = ARTIFACTS / "prepare"
EXPORT = ARTIFACTS / "export"

CHECKPOINTS = Path("checkpoints")
MLFLOW_OUTBOX = Path(".mlflow-outbox")

REPORTS = Path("reports")
PREDICTIONS = REPORTS / "predictions.jsonl"

# Caches only: deleting them costs time and changes no result.
CACHE = Path(".vlgraft")
NODES = CACHE / "nodes.json"
FEATURE_CACHE = CACHE / "features"


def report(name: str) -> Path:
    return REPORTS / f"{name}.json"
