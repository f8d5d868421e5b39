"""`vlgraft init` and `dvc repro` from an installed copy, away from the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from workspaces import Workspace

ROOT = Path(__file__).parents[1]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def installed(folder, requirement):
    """A new environment that borrows this one's dependencies, but not its vlgraft."""
    venv.create(folder / "venv", symlinks=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [folder / "venv/bin/python", "-m", "pip", "install", "--ignore-installed"]
    subprocess.run([*pip, *OFFLINE, requirement], check=True)
    assert sorted(path.name for path in packages.iterdir() if "." not in path.name) == ["vlgraft"]
    return Workspace(folder, scripts=folder / "venv/bin"), packages / "vlgraft"


def test_wheel_trains_on_own_data_and_an_edit_to_evaluation_retrains_nothing(tmp_path, repository):
    wheel = [sys.executable, "-m", "pip", "wheel", "--wheel-dir", tmp_path]
    subprocess.run([*wheel, *OFFLINE, repository], check=True)
    workspace, library = installed(tmp_path, *tmp_path.glob("*.whl"))
    workspace.init("--data", workspace.questions).repro()
    assert workspace.report("pretrain") == {"steps": 0}
    assert workspace.report("evaluate")["exact_match"] >= 0.9
    assert "index.html" in workspace.run("python", "-m", "dvc", "plots", "show")

    with (library / "evaluation/metrics.py").open("a") as file:
        file.write("# An edit.\n")
    assert workspace.repro() == ["snapshot", "evaluate", "export"]


def test_git_url_runs_the_demo_on_tiny_models(tmp_path, repository):
    workspace, _ = installed(tmp_path, f"git+file://{repository}")
    short = {"pretrain.budget": "2 steps", "finetune.budget": "2 steps", "data.max_length": 32}
    workspace.init(**{"model.precision": "bf16"} | short).repro()
    config = json.loads((workspace.root / "artifacts/export/config.json").read_text())
    assert (config["dtype"], config["vision_feature_layer"]) == ("bfloat16", 1)
    assert config["image_seq_length"] == 4
    assert workspace.report("prepare_pretrain")["truncated"] > 0
    splits = [workspace.report(f"prepare_{split}")["images"] for split in ("finetune", "test")]
    assert sum(splits) == 1797
    assert workspace.report("evaluate")["images"] == splits[1]
