"""Tokenizes one split to an Arrow dataset: `python -m stages.prepare SPLIT`."""

import sys

from stages import run_stage
from vlgraft import paths
from vlgraft.config.evaluation import split_of
from vlgraft.config.schema import Settings
from vlgraft.console import say
from vlgraft.data.tally import Tally, listed
from vlgraft.environment import hide_torch
from vlgraft.reports import mark_skipped, write_report
from vlgraft.snapshot import pinned_models, pinned_source_reader


def main(settings: Settings) -> None:
    split, tally = sys.argv[1], Tally()
    folder = paths.prepared(split)
    if split == "pretrain" and settings.data.pretrain.source is None:
        mark_skipped(folder)
        report(split, tally, {})
        return

    if not settings.model.trust_remote_code:
        hide_torch()
    from vlgraft.data.encode import RowEncoder
    from vlgraft.data.prepare import prepare_split
    from vlgraft.tracking.run import tracked_run

    with tracked_run("prepare", settings, name=f"prepare@{split}") as run:
        encoder = RowEncoder.for_models(pinned_models(settings), settings.data)
        read, sets = pinned_source_reader(settings), {}
        try:
            prepare_split(split, settings, read, encoder, folder, tally)
            for name in settings.evaluate.sets or () if split == "test" else ():
                own, sets[name] = split_of(name), Tally()
                prepare_split(own, settings, read, encoder, paths.prepared(own), sets[name])
        finally:
            details = report(split, tally, sets)
            run.log_metrics(tally.counts())
            for name in ("rejected", "notes"):
                run.log_file(paths.report(f"{name}_{split}"))
            if tally.rows or details:
                summaries = (
                    f"{x}: {each.summary()}" for x, each in ({split: tally} | sets).items()
                )
                say("\n".join(summaries) + details)


def report(split: str, tally: Tally, sets: dict[str, Tally]) -> str:
    """Writes the reports, and returns their first lines for the terminal."""
    write_report(f"prepare_{split}", tally.counts() | {split_of(x): sets[x].counts() for x in sets})
    rejections = [remark for each in (tally, *sets.values()) for remark in each.rejections]
    notes = [remark for each in (tally, *sets.values()) for remark in each.notes]
    details = ""
    for name, remarks in ((f"rejected_{split}", rejections), (f"notes_{split}", notes)):
        write_report(name, [each._asdict() for each in remarks])
        details += listed(remarks, f" in {paths.report(name)}")
    return details


if __name__ == "__main__":
    run_stage(main)
