"""Tokenizes one split to an Arrow dataset: `python -m stages.prepare SPLIT`."""

import sys
from dataclasses import asdict

from stages import run_stage
from vlgraft import paths
from vlgraft.config.pretrained import context_length
from vlgraft.config.schema import Settings
from vlgraft.console import say
from vlgraft.reports import mark_skipped, write_report
from vlgraft.snapshot import pinned_models, pinned_source_reader


def main(settings: Settings) -> None:
    split = sys.argv[1]
    folder = paths.PREPARED / split
    if split == "pretrain" and settings.data.pretrain.source is None:
        mark_skipped(folder)
        write_report(f"rejected_{split}", [])
        write_report(f"prepare_{split}", {"rows": 0})
        return

    if not settings.model.trust_remote_code:
        # Tokenizers and configs work without torch, but spend 3 seconds importing it if they can.
        sys.modules["torch"] = None  # type: ignore[assignment]
    from vlgraft.data.encode import RowEncoder
    from vlgraft.data.prepare import prepare_split
    from vlgraft.data.template import load_tokenizer
    from vlgraft.tracking import tracked_run

    with tracked_run("prepare", settings, name=f"prepare@{split}") as run:
        models = pinned_models(settings)
        models.vision_layer()  # A bad one should fail here, before any weights load.
        max_length = context_length(models.language.config(), settings.data.max_length)
        encoder = RowEncoder(load_tokenizer(models.language), models.num_image_tokens(), max_length)
        tally = prepare_split(split, settings, pinned_source_reader(settings), encoder, folder)
        write_report(f"rejected_{split}", [asdict(each) for each in tally.rejections])
        write_report(f"prepare_{split}", tally.counts())
        run.log_metrics(tally.counts())
        run.log_file(paths.report(f"rejected_{split}"))
    say(f"{split}: {tally.describe()}")


if __name__ == "__main__":
    run_stage(main)
