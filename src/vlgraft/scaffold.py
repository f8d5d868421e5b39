"""Makes a new workspace."""

import glob
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from vlgraft import paths
from vlgraft.config.params import (
    PATH_KEYS,
    as_override,
    default_params,
    parse_settings,
    with_overrides,
)
from vlgraft.config.training import FinetuneSettings, TrainSettings
from vlgraft.data.storage.files import is_glob, is_remote
from vlgraft.data.storage.local import find_local
from vlgraft.data.storage.store import is_on_hub
from vlgraft.errors import UserError

SHARED_FILES = (".dvc/.gitignore", ".dvc/config", ".dvcignore", ".gitignore", "dvc.yaml")
DEMO_SIGNS = re.compile("data.generator|sweep:")  # Of an experiment that is sized for it.
SHARED_PACKAGES = ("stages", "flows")


def create_workspace(
    folder: Path, sources: Mapping[str, str], models: Mapping[str, str], overrides: Sequence[str]
) -> None:
    """`sources` maps splits to the user's sources. With none, the workspace holds the demo."""
    template = _template()
    if sources and "finetune" not in sources:
        raise UserError("--captions and --test need --data, the rows to fine-tune on.")
    for source in sources.values():
        if not is_remote(source) and not is_on_hub(source):
            find_local(source)
    chosen = [
        as_override(f"data.{split}.source", _rebased_path(source, folder))
        for split, source in sources.items()
    ]
    chosen += [f"model.{role}={name}" for role, name in models.items()]
    params = default_params() if sources else (template / paths.PARAMS).read_text()
    rebased = [_rebased(each, folder) for each in (*chosen, *overrides)]
    params = with_overrides(params, rebased)
    settings = parse_settings(params)
    if sources and not settings.model.vision and settings.pretrain.lr == TrainSettings().lr:
        # The default suits a new projector, and is too high for adapters.
        params = with_overrides(params, [f"pretrain.lr={FinetuneSettings().lr}", *rebased])

    names = list(SHARED_FILES)
    for package in SHARED_PACKAGES if sources else (*SHARED_PACKAGES, "demo"):
        names += [f"{package}/{module.name}" for module in (template / package).glob("*.py")]
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose a new folder.")
    for name in [str(paths.PARAMS), str(paths.EXPERIMENTS), *names]:
        if (folder / name).exists():
            raise UserError(f"{folder / name} exists and would be lost. Choose a new folder.")

    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(template / name, folder / name)
    (folder / paths.PARAMS).write_text(params, encoding="utf-8")
    experiments = (template / paths.EXPERIMENTS).read_text()
    (folder / paths.EXPERIMENTS).write_text(_without_demos(experiments) if sources else experiments)
    _ensure_git_repository(folder)


def _without_demos(experiments: str) -> str:
    blocks = experiments.split("\n\n")
    return "\n\n".join(block for block in blocks if not DEMO_SIGNS.search(block))


def _template() -> Path:
    """The wheel's copy of the workspace files or, in an editable install, the checkout."""
    package = Path(__file__).parent
    return package / "template" if (package / "template").is_dir() else package.parents[1]


def _rebased(override: str, workspace: Path) -> str:
    key, _, value = override.partition("=")
    path = _rebased_path(value, workspace) if key.endswith(PATH_KEYS) else value
    return override if path == value else as_override(key, path)


def _rebased_path(value: str, workspace: Path) -> str:
    """A path or a glob was typed from here, but will be read from the workspace."""
    if not (os.path.lexists(value) or (is_glob(value) and any(glob.iglob(value, recursive=True)))):  # noqa: PTH207
        return value
    path, root = Path(value).absolute(), workspace.absolute()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _ensure_git_repository(folder: Path) -> None:
    """DVC needs one. A surrounding repository will do, unless it ignores the folder."""
    if not shutil.which("git"):
        raise UserError(f"DVC needs git. Install it, then run `git init` in {folder}.")
    check = subprocess.run(["git", "check-ignore", "dvc.yaml"], cwd=folder, capture_output=True)
    if check.returncode != 1:  # 0: ignored. 1: tracked or trackable. 128: no repository.
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True, capture_output=True)
