"""The second stage of training: by default adapters and the projector, on instructions."""

from stages import run_stage
from vlgraft.config.schema import Settings
from vlgraft.launch import become_rank


def main(settings: Settings) -> None:
    become_rank("stages.finetune", settings.hardware)

    from stages.training import train_stage

    train_stage("finetune", settings)


if __name__ == "__main__":
    run_stage(main)
