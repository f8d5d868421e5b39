"""One module for each stage of `dvc.yaml`: read the settings, call the library, write outputs."""

import atexit
import os
from collections.abc import Callable

from vlgraft import paths
from vlgraft.config.params import load_settings
from vlgraft.config.schema import Settings
from vlgraft.console import user_errors_as_messages
from vlgraft.environment import collect_less_often, quiet_dependencies
from vlgraft.errors import UserError
from vlgraft.launch import is_launched
from vlgraft.lifetime import end_with_parents, leave_at_once

# Python runs this file before any stage, and so before any import that reads these switches.
quiet_dependencies()
collect_less_often()


def run_stage(main: Callable[[Settings], None]) -> None:
    end_with_parents(is_launched())
    with user_errors_as_messages():
        settings = load_settings(paths.PARAMS)
        # DVC would file this stage's result under the settings that the snapshot saw.
        is_later = os.environ.get("DVC_STAGE", "snapshot").rpartition(":")[2] != "snapshot"
        if is_later and paths.SETTINGS.read_text("utf-8").strip() != settings.what_shapes_results():
            raise UserError(f"{paths.PARAMS} has changed since `snapshot` ran. Run `dvc repro`.")
        main(settings)
    if is_launched():
        atexit.register(leave_at_once)
