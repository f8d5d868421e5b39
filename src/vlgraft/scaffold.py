"""Makes a new workspace."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from vlgraft import paths
from vlgraft.config.params import default_params, parse_settings, with_overrides
from vlgraft.errors import UserError

SHARED_FILES = (".dvc/.gitignore", ".dvc/config", ".dvcignore", ".gitignore", "dvc.yaml")
SHARED_PACKAGES = ("stages", "flows")
PATH_KEYS = (".source", ".images", ".generator", ".vision", ".language")


def create_workspace(
    folder: Path, sources: Mapping[str, Path], models: Mapping[str, str], overrides: Sequence[str]
) -> None:
    """`sources` maps splits to the user's files. With none, the workspace holds the demo."""
    template = _template()
    if sources and "finetune" not in sources:
        raise UserError("--captions and --test need --data, the rows to fine-tune on.")
    for source in sources.values():
        if not source.is_file():
            raise UserError(f"{source} is not a file.")
    chosen = [f"data.{split}.source={path}" for split, path in sources.items()]
    chosen += [f"model.{role}={name}" for role, name in models.items()]
    params = default_params() if sources else (template / paths.PARAMS).read_text()
    params = with_overrides(params, [_rebased(each, folder) for each in (*chosen, *overrides)])
    parse_settings(params)

    names = list(SHARED_FILES)
    for package in SHARED_PACKAGES if sources else (*SHARED_PACKAGES, "demo"):
        names += [f"{package}/{module.name}" for module in (template / package).glob("*.py")]
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose a new folder.")
    for name in [str(paths.PARAMS), *names]:
        if (folder / name).exists():
            raise UserError(f"{folder / name} exists and would be lost. Choose a new folder.")

    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(template / name, folder / name)
    (folder / paths.PARAMS).write_text(params, encoding="utf-8")
    _ensure_git_repository(folder)


def _template() -> Path:
    """The wheel's copy of the workspace files or, in an editable install, the checkout."""
    package = Path(__file__).parent
    return package / "template" if (package / "template").is_dir() else package.parents[1]


def _rebased(override: str, workspace: Path) -> str:
    """A path was typed from here, but will be read from the workspace."""
    key, _, value = override.partition("=")
    if not (key.endswith(PATH_KEYS) and value and os.path.lexists(value)):
        return override
    path, root = Path(value).absolute(), workspace.absolute()
    path = path.relative_to(root) if path.is_relative_to(root) else path
    return f"{key}={json.dumps(str(path), ensure_ascii=False)}"


def _ensure_git_repository(folder: Path) -> None:
    """DVC needs one. A surrounding repository will do, unless it ignores the folder."""
    if not shutil.which("git"):
        raise UserError(f"DVC needs git. Install it, then run `git init` in {folder}.")
    check = subprocess.run(["git", "check-ignore", "dvc.yaml"], cwd=folder, capture_output=True)
    if check.returncode != 1:  # 0: ignored. 1: tracked or trackable. 128: no repository.
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True, capture_output=True)
