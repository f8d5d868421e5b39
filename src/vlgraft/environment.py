"""Turns off the telemetry and chatter of dependencies, which read these switches on import."""

import atexit
import gc
import logging
import os
import sys
import warnings

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}
NO_CHATTER = {
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",  # The run's page still gets them.
    "TOKENIZERS_PARALLELISM": "false",  # Workers use the cores, and it would warn in each.
    "TRANSFORMERS_VERBOSITY": "error",
}
# MLflow would retry for minutes. The outbox tries again by itself.
NO_WAITING = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "60"}


def collect_less_often() -> None:
    """torch, transformers and MLflow create millions of objects that never die.

    Collecting less often, and not at all on exit, takes up to 3 seconds off a command.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def hide_torch() -> None:
    """Tokenizers and configs work without torch, but spend 3 seconds importing it if they can."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def quiet_dependencies() -> None:
    """Call before importing any of them. A variable that the user has set wins."""
    for name, value in (NO_TELEMETRY | NO_CHATTER | NO_WAITING).items():
        os.environ.setdefault(name, value)
    # transformers and bitsandbytes would fetch compiled code from the Hub, and run it.
    if os.environ.setdefault("USE_HUB_KERNELS", "0") == "0":
        sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        logging.getLogger("DeepSpeed").disabled = True  # It resets its own level on import.
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
