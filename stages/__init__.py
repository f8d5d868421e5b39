"""One module for each stage of `dvc.yaml`: read the settings, call the library, write outputs."""

from collections.abc import Callable

from vlgraft import paths
from vlgraft.config.params import load_settings
from vlgraft.config.schema import Settings
from vlgraft.console import user_errors_as_messages
from vlgraft.environment import quiet_dependencies

# Python runs this file before any stage, and so before any import that reads these switches.
quiet_dependencies()


def run_stage(main: Callable[[Settings], None]) -> None:
    with user_errors_as_messages():
        main(load_settings(paths.PARAMS))
