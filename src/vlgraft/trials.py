"""A trial is a small workspace under `runs/`, with its own settings and outputs.

All else in it is a link to the parent's. So paths mean the same in both, DVC's cache serves
both, and MLflow has one store.
"""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from vlgraft import paths
from vlgraft.config.params import PATH_KEYS, dump_yaml, parse_yaml

COPIED = ("dvc.yaml", ".dvcignore")
NEVER_SHARED = {".dvc", ".git", "dvc.lock", "dvc_plots", *COPIED} | {
    path.name for path in (paths.PARAMS, paths.TRIALS, paths.CHECKPOINTS, paths.MLFLOW_OUTBOX)
}
WINNER = "winner"  # In a sweep's folder. It names that of the best trial.
LONGEST_NAME = 100


def trial_name(experiment: str, changes: Mapping[str, Any]) -> str:
    """It spells out the changes. A digest of them keeps apart names that are cut or made safe."""
    if not changes:
        return experiment
    pairs = sorted(changes.items())
    spelt = re.sub(r"[^\w.,=-]+", "_", ",".join(_spelt(*pair) for pair in pairs))
    digest = xxhash.xxh32_hexdigest(repr(pairs).encode())
    return f"{experiment},{spelt}".encode()[:LONGEST_NAME].decode(errors="ignore") + f",{digest}"


def create_trial(name: str, params: str) -> Path:
    """Or brings it up to date, keeping its outputs and checkpoints."""
    from vlgraft.workspace import cache_folder, output_roots  # DVC is slow to import.

    folder, own = paths.TRIALS / name, NEVER_SHARED | output_roots()
    (folder / ".dvc").mkdir(parents=True, exist_ok=True)
    cache = os.path.relpath(cache_folder(), (folder / ".dvc").resolve())
    (folder / ".dvc/config").write_text(
        "[core]\n    no_scm = true\n    analytics = false\n    check_update = false\n"
        f'[cache]\n    dir = "{cache}"\n'
    )
    for copied in filter(os.path.exists, COPIED):
        shutil.copyfile(copied, folder / copied)
    (folder / paths.PARAMS).write_text(_seen_from_a_trial(params, own), encoding="utf-8")

    for shared in (paths.CACHE, paths.MLFLOW_FILES):
        shared.mkdir(exist_ok=True)
    paths.MLFLOW_STORE.touch()
    for entry in Path().iterdir():
        link = folder / entry.name
        if entry.name not in own and entry.suffix != ".dvc" and not os.path.lexists(link):
            link.symlink_to(os.path.relpath(entry.absolute(), folder.resolve()))
    return folder


def _spelt(key: str, value: Any) -> str:
    if "deepspeed" in f"{key}{value}":  # Its raw keys may hold a secret.
        return key
    return f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"


def _seen_from_a_trial(params: str, unshared: set[str]) -> str:
    """No link can stand in for a path that leaves the workspace, or names a parent's output."""

    def visit(node: Any, key: str) -> Any:
        if isinstance(node, dict | list):
            for place in list(node) if isinstance(node, dict) else range(len(node)):
                inner = f"{key}.{place}" if isinstance(node, dict) else key
                node[place] = visit(node[place], inner)
        elif isinstance(node, str) and key.endswith(PATH_KEYS):
            first = os.path.normpath(node).partition(os.sep)[0]
            if first in {os.pardir, *unshared}:
                return str(Path.cwd() / node)
        return node

    return dump_yaml(visit(parse_yaml(params, "params.yaml"), ""))
