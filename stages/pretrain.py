"""The first stage of training: by default the projector on captions, or a text model."""

from stages import run_stage
from vlgraft import paths
from vlgraft.config.schema import Settings
from vlgraft.console import say
from vlgraft.launch import become_rank
from vlgraft.reports import mark_skipped, write_curves, write_report


def main(settings: Settings) -> None:
    if settings.data.pretrain.source is None:
        say("Skipped, because data.pretrain.source is null.")
        mark_skipped(paths.ARTIFACTS / "pretrain")
        mark_skipped(paths.details("pretrain"))
        write_curves("pretrain", [])
        write_report("pretrain", {"steps": 0})
        return
    become_rank("stages.pretrain", settings.hardware)

    from stages.training import train_stage

    train_stage("pretrain", settings)


if __name__ == "__main__":
    run_stage(main)
