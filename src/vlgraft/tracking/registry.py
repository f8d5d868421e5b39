"""Registers the export in MLflow's model registry, and crowns it if it is the best so far."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

from vlgraft import paths
from vlgraft.config.schema import Settings
from vlgraft.console import say
from vlgraft.data.digests import DigestCache, combined_digest
from vlgraft.errors import Outage
from vlgraft.reports import read_report
from vlgraft.tracking.outbox import tracking_uri

ALIAS = "champion"
SIGNATURE = ModelSignature(
    Schema([ColSpec("string", "prompt"), ColSpec("binary", "image", required=False)]),
    Schema([ColSpec("string")]),
)


def register_export(settings: Settings, name: str) -> None:
    scores = read_report("evaluate")
    # Without the card, which changes with settings that leave the model as it is.
    files = sorted(str(path) for path in paths.MERGED.rglob("*") if path.is_file())
    tags = {key: str(scores[key]) for key in ("exact_match", "bits_per_byte")}
    tags["export"] = combined_digest(DigestCache(paths.CACHE).of_files(files).values())
    tags["test_data"] = _test_digest(settings, scores)
    if not paths.LAST_RUN.exists():
        raise Outage(f"{name} was not registered, as MLflow has not received this run yet.")
    mlflow.set_tracking_uri(tracking_uri())
    try:
        client = mlflow.MlflowClient()
        known = client.search_model_versions(f"name = '{name}'")
        same = (each for each in known if tags.items() <= each.tags.items())
        ours = next(same, None) or mlflow.register_model(_log_model(), name, tags=tags)
        number = client.get_registered_model(name).aliases.get(ALIAS)
        if not (reason := number and _why_not(tags, client.get_model_version(name, number).tags)):
            client.set_registered_model_alias(name, ALIAS, ours.version)
    except MlflowException as error:
        raise Outage(f"{name} was not registered: MLflow fails with {error.error_code}.") from None
    is_champion = not reason or str(number) == str(ours.version)
    verdict = f"It is the {ALIAS}." if is_champion else f"Version {number} stays {ALIAS}: {reason}."
    say(f"Registered as version {ours.version} of {name}. {verdict}")


def _why_not(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    if ours["test_data"] != theirs.get("test_data"):
        return "it was scored on other test data. A fixed data.test.source keeps them comparable"

    def merit(tags: dict[str, str]) -> tuple[float, float]:
        match, bits = (tags[x].replace("None", "0") for x in ("exact_match", "bits_per_byte"))
        return float(match), -float(bits)

    return None if merit(ours) > merit(theirs) else "it scores as well or better"


def _test_digest(settings: Settings, scores: dict[str, Any]) -> str:
    """Of the rows before they are tokenized, so that other language models compare."""
    sources, data = json.loads(paths.SOURCES.read_text()), settings.data
    rows = sources["test"] or [sources["finetune"], data.holdout.model_dump(), settings.seed]
    return combined_digest([json.dumps([rows, scores["questions"], data.max_length, data.overlap])])


def _log_model() -> str:
    with mlflow.start_run(json.loads(paths.LAST_RUN.read_text())["run_id"]):
        return mlflow.pyfunc.log_model(
            name="model",
            python_model=str(Path(__file__).parents[1] / "pyfunc.py"),  # As code: no pickle.
            artifacts={"export": str(paths.EXPORT)},
            signature=SIGNATURE,
            pip_requirements=[f"{x}=={version(x)}" for x in ("vlgraft", "torch", "transformers")],
        ).model_uri
