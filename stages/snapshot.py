"""Checks the settings, and notes the state of the code, the data and the base models."""

from stages import run_stage
from vlgraft.config.schema import Settings
from vlgraft.snapshot import take_snapshot
from vlgraft.tracking.attempt import begin_attempt
from vlgraft.tracking.outbox import waiting_journals


def main(settings: Settings) -> None:
    begin_attempt()
    take_snapshot(settings)
    if waiting_journals(
        with_trials=True
    ):  # This stage always runs, so it sends what an outage held back.
        from vlgraft.tracking.delivery import Courier

        Courier(with_trials=True).close()


if __name__ == "__main__":
    run_stage(main)
