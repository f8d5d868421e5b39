"""The model to ship: the very files that were scored, and a card with those scores."""

import shutil

from stages import run_stage
from vlgraft import paths
from vlgraft.config.data import SPLITS
from vlgraft.config.schema import Settings
from vlgraft.data.storage.files import link_or_copy
from vlgraft.environment import hide_torch
from vlgraft.evaluation.card import model_card
from vlgraft.evaluation.results import Results
from vlgraft.reports import read_report, write_report
from vlgraft.serving import serving_targets
from vlgraft.snapshot import pinned_models
from vlgraft.tracking.run import tracked_run


def main(settings: Settings) -> None:
    if not settings.model.trust_remote_code:
        hide_torch()
    with tracked_run("export", settings) as run:
        models = pinned_models(settings)
        counts = {split: read_report(f"prepare_{split}") for split in SPLITS}
        counts |= {split: counts["test"][split] for split in settings.splits[len(SPLITS) :]}
        results, targets = Results.load(paths.SCORES), serving_targets(models)
        shutil.rmtree(paths.EXPORT, ignore_errors=True)
        shutil.copytree(paths.MERGED, paths.EXPORT, copy_function=link_or_copy)
        card = paths.EXPORT / "README.md"
        card.write_text(model_card(settings, models, results, counts, targets), encoding="utf-8")
        size = sum(file.stat().st_size for file in paths.EXPORT.rglob("*") if file.is_file())
        numbers = read_report("merge") | {"size_gb": round(size / 1e9, 3)}
        write_report("export", numbers)
        run.log_metrics(numbers)
        run.log_file(card)


if __name__ == "__main__":
    run_stage(main)
