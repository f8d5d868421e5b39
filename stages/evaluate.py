"""Scores the export on the test split."""

from datasets import load_from_disk

from stages import run_stage
from vlgraft import paths
from vlgraft.config.schema import Settings
from vlgraft.evaluation.scoring import evaluate_export
from vlgraft.reports import write_lines, write_report
from vlgraft.tracking.run import tracked_run


def main(settings: Settings) -> None:
    with tracked_run("evaluate", settings) as run:
        dataset = load_from_disk(paths.PREPARED / "test")
        scores, predictions = evaluate_export(paths.EXPORT, dataset, settings, paths.FEATURE_CACHE)
        write_report("evaluate", scores)
        write_lines(paths.PREDICTIONS, predictions)
        run.log_metrics(scores)
        run.log_file(paths.PREDICTIONS)


if __name__ == "__main__":
    run_stage(main)
