"""Runs and times the commands that users type."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlgraft.launch import RANK_VARIABLES


def run(*command: Any, cwd: Path = Path(), **variables: str) -> str:
    """Its output. It uses this Python's environment, activated or not."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    # Training in this process sets these, and a Trainer would then wait for other ranks.
    environment = {name: each for name, each in os.environ.items() if name not in RANK_VARIABLES}
    environment |= variables | {"PATH": search_path}
    words = [sys.executable if each == "python" else str(each) for each in command]
    result = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def timed(*command: Any, cwd: Path = Path(), **variables: str) -> float:
    started = time.perf_counter()
    run(*command, cwd=cwd, **variables)
    return round(time.perf_counter() - started, 2)


def stage(name: str, workspace: Path, **variables: str) -> float:
    """The very command that DVC would run. `prepare@test` names a split, as there."""
    module, *split = name.split("@")
    return timed("python", "-m", f"stages.{module}", *split, cwd=workspace, **variables)


def init(workspace: Path, data: Path, settings: Mapping[str, Any]) -> float:
    pairs = (f"--set={key}={'null' if each is None else each}" for key, each in settings.items())
    code = "from vlgraft.cli import app; app()"  # `vlgraft`, also where it is only on the path.
    return timed("python", "-c", code, "init", workspace, "--data", data, *pairs)
