"""Scores the merged model on the test sets and the benchmarks, and writes the report."""

from datasets import load_from_disk

from stages import run_stage
from vlgraft import paths
from vlgraft.config.evaluation import split_of
from vlgraft.config.schema import Settings
from vlgraft.evaluation.asking import Subjects
from vlgraft.evaluation.harness import run_benchmarks
from vlgraft.evaluation.report import write_page
from vlgraft.evaluation.responder import Cache
from vlgraft.evaluation.scoring import evaluate
from vlgraft.lineage import starting_bundle
from vlgraft.reports import write_lines, write_report
from vlgraft.snapshot import pinned_baseline, pinned_models
from vlgraft.tracking.run import tracked_run


def main(settings: Settings) -> None:
    with tracked_run("evaluate", settings) as run:
        before = starting_bundle("finetune", settings) or pinned_models(settings)
        subjects = Subjects(paths.MERGED, before, pinned_baseline(settings))
        sets = {x: load_from_disk(paths.prepared(split_of(x))) for x in settings.evaluate.scorings}
        cache = Cache(paths.FEATURE_CACHE, settings.hardware.feature_cache_gb)
        # First, so that a misspelt task fails at once.
        has_tasks = settings.evaluate.benchmarks.tasks
        benchmarks = run_benchmarks(paths.MERGED, settings, cache) if has_tasks else {}
        results, predictions = evaluate(subjects, sets, settings, cache)
        results.benchmarks = benchmarks

        write_report("evaluate", results.flat())
        results.save(paths.SCORES)
        write_lines(paths.PREDICTIONS, predictions)
        title = " + ".join(filter(None, (settings.model.vision, settings.model.language)))
        curves = {stage: paths.curves(stage) for stage in settings.training_stages}
        write_page(paths.REPORT_PAGE, title, results, predictions, curves)
        run.log_metrics(results.flat())
        run.log_table(predictions, "predictions.json")
        for path in (paths.REPORT_PAGE, paths.SCORES, paths.PREDICTIONS):
            run.log_file(path)


if __name__ == "__main__":
    run_stage(main)
