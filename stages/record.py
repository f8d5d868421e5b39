"""Writes the run's row in MLflow: `python -m stages.record [LAST_STAGE STATUS [PARENT]]`."""

import os
import sys

from stages import run_stage
from vlgraft.config.schema import Settings
from vlgraft.reports import DEFER_SUMMARY_VARIABLE, show_summary
from vlgraft.tracking.record import record_pipeline


def main(
    settings: Settings, until: str = "export", status: str = "FINISHED", parent: str = ""
) -> None:
    record_pipeline(settings, until, status, parent)
    # A sweep's trials are not candidates: that would choose among them by the test split.
    if until == "export" and settings.registry.name and not parent:
        from vlgraft.tracking.registry import register_export

        register_export(settings, settings.registry.name)
    if until == "export" and DEFER_SUMMARY_VARIABLE not in os.environ:
        show_summary()


if __name__ == "__main__":
    run_stage(lambda settings: main(settings, *sys.argv[1:]))
