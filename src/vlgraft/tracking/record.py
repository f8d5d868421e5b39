"""The one MLflow row of a pipeline run: every setting, every score, and where they came from."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from vlgraft import paths
from vlgraft.config.params import parse_yaml
from vlgraft.config.schema import Settings
from vlgraft.reports import read_report
from vlgraft.tracking.attempt import current_attempt
from vlgraft.tracking.outbox import open_journals
from vlgraft.tracking.run import tracked_run

REPORTED = ("pretrain", "finetune", "merge", "evaluate", "export")
RUN_KEY = "run_key"  # In a training stage's details, so that DVC restores it with the results.


def record_pipeline(settings: Settings, until: str, status: str, parent: str | None) -> None:
    """`until` is the last stage that was to run. If the run did not finish, it has no report."""
    count = REPORTED.index(until) + 1 if until in REPORTED else 0
    stages = REPORTED[:count] if status == "FINISHED" else ()
    for journal in open_journals() if status != "FINISHED" else ():  # Their stages were killed.
        journal.close(status)
    attempt, name = current_attempt(), paths.trial_name() or "pipeline"
    with tracked_run("pipeline", settings, name, attempt.key, parent or "", attempt.started) as run:
        run.status = status
        links = {}
        for stage in stages:
            prefix = "" if stage == "evaluate" else f"{stage}."
            run.log_metrics({prefix + name: value for name, value in read_report(stage).items()})
            if (key := paths.details(stage) / RUN_KEY).exists():
                links[f"{stage}_run_id"] = key.read_text()
        if "evaluate" in stages:
            run.log_file(paths.REPORT_PAGE)
        run.describe(_commit() | _output_hashes(), links, _datasets(settings))


def _commit() -> dict[str, str]:
    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], capture_output=True, text=True).stdout.strip()

    if not shutil.which("git") or not (commit := git("rev-parse", "--verify", "--quiet", "HEAD")):
        return {}
    is_dirty = bool(git("status", "--porcelain", "--untracked-files=no"))
    return {"mlflow.source.git.commit": commit, "mlflow.source.git.dirty": str(is_dirty).lower()}


def _output_hashes() -> dict[str, str]:
    lock = Path("dvc.lock")
    stages = parse_yaml(lock.read_text("utf-8"), lock.name)["stages"] if lock.exists() else {}
    outputs = (each for stage in stages.values() for each in stage.get("outs", []))
    kept = (each for each in outputs if Path(each["path"]).is_relative_to(paths.ARTIFACTS))
    return {f"dvc.{each['path']}": str(each["md5"]) for each in kept}


def _datasets(settings: Settings) -> list[dict[str, Any]]:
    digests = json.loads(paths.SOURCES.read_text()) if paths.SOURCES.exists() else {}
    return [
        {"source": source.source, "digest": digest, "split": split}
        for split, own in digests.items()
        if split in settings.splits
        for source, digest in zip(settings.sources(split), own, strict=False)
    ]
