"""The Prefect server and the MLflow UI of `vlgraft serve`, on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil
from filelock import FileLock, Timeout

from vlgraft import paths
from vlgraft.environment import quiet_dependencies
from vlgraft.errors import UserError

HOST = "127.0.0.1"
PREFECT_VARIABLE, MLFLOW_UI_VARIABLE = "PREFECT_API_URL", "VLGRAFT_MLFLOW_UI"
SECONDS_TO_START = 180
# `python -m`, but it ends even if this process is killed.
TETHERED = (
    "import runpy, vlgraft.lifetime; vlgraft.lifetime.end_with_parents(always=True); "
    "runpy.run_module({!r}, run_name='__main__', alter_sys=True)"
)


@contextmanager
def local_servers() -> Iterator[None]:
    """Starts each that the environment does not name, and then names it there."""
    quiet_dependencies()
    with ExitStack() as stack:
        try:
            stack.enter_context(_serving_lock().acquire(timeout=1))
        except Timeout:
            raise UserError("`vlgraft serve` is already running in this workspace.") from None
        paths.SERVERS.unlink(missing_ok=True)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        addresses, starting = {}, []
        if PREFECT_VARIABLE not in os.environ:
            port = _free_port(4200)
            os.environ[PREFECT_VARIABLE] = addresses[PREFECT_VARIABLE] = f"http://{HOST}:{port}/api"
            starting.append(stack.enter_context(_server("prefect", port, "server", "start")))
        if not (store := os.environ.get("MLFLOW_TRACKING_URI", "")).startswith("http"):
            port = _free_port(5000)
            addresses[MLFLOW_UI_VARIABLE] = f"http://{HOST}:{port}"
            os.environ["MLFLOW_BACKEND_STORE_URI"] = store or f"sqlite:///{paths.MLFLOW_STORE}"
            os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
            starting.append(stack.enter_context(_server("mlflow", port, "ui", "--workers=1")))
        for each in starting:
            _wait_until_listening(*each)
        os.environ.update(addresses)
        paths.SERVERS.write_text(json.dumps(addresses))
        yield


def use_running_servers() -> None:
    """Those of a `vlgraft serve` in this workspace, unless the environment names others."""
    try:
        with _serving_lock().acquire(blocking=False):
            return
    except Timeout:
        with suppress(FileNotFoundError):  # They are still starting.
            for name, address in json.loads(paths.SERVERS.read_text()).items():
                os.environ.setdefault(name, address)


def mlflow_address() -> str | None:
    """Where a browser finds MLflow, if that is known."""
    store = os.environ.get("MLFLOW_TRACKING_URI", "")
    address = store if store.startswith("http") else os.environ.get(MLFLOW_UI_VARIABLE)
    return address and without_password(address).rstrip("/")


def without_password(address: str) -> str:
    return re.sub(r"//[^/]*@", "//", address)


def _serving_lock() -> FileLock:
    return FileLock(paths.SERVERS.with_suffix(".lock"))


@contextmanager
def _server(name: str, port: int, *arguments: str) -> Iterator[tuple[str, int, psutil.Popen]]:
    command = [
        sys.executable,
        "-c",
        TETHERED.format(name),
        *arguments,
        "--host",
        HOST,
        "--port",
        str(port),
    ]
    with (paths.CACHE / f"{name}.log").open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
    try:
        yield name, port, process
    finally:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            for each in family:
                each.terminate()
            for each in psutil.wait_procs(family, timeout=10)[1]:
                each.kill()


def _wait_until_listening(name: str, port: int, process: psutil.Popen) -> None:
    deadline = time.monotonic() + SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((HOST, port)):
            return
        time.sleep(0.3)
    raise UserError(f"The {name} server did not start. Its log is {paths.CACHE / name}.log.")


def _free_port(usual: int) -> int:
    with suppress(OSError), socket.create_server((HOST, usual)):
        return usual
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]
