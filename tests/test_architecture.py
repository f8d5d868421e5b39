"""Imports run one way, and heavy ones are paid only where they are used."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORCHESTRATION = {"prefect", "dvc", "flows", "vlgraft.workspace"}
ABOVE_THE_MODEL = ORCHESTRATION | {"stages", "mlflow", "vlgraft.tracking", "vlgraft.snapshot"}
ABOVE_THE_DATA = ABOVE_THE_MODEL | {"vlgraft.train", "vlgraft.evaluation"}
FORBIDDEN = {
    "stages": ORCHESTRATION,
    "flows": {"stages", "torch", "vlgraft.data", "vlgraft.model", "vlgraft.train"},
    "src/vlgraft/train": ABOVE_THE_MODEL | {"vlgraft.evaluation"},
    "src/vlgraft/evaluation": ABOVE_THE_MODEL | {"vlgraft.train"},
    "src/vlgraft/model": ABOVE_THE_DATA,
    "src/vlgraft/data": ABOVE_THE_DATA | {"vlgraft.model", "torch"},
    "src/vlgraft/config": ABOVE_THE_DATA | {"vlgraft.model", "vlgraft.data", "torch"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def python(code, **options):
    return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True, **options)


@pytest.mark.parametrize("part", FORBIDDEN)
def test_imports_run_one_way(part):
    names = {name for path in (ROOT / part).rglob("*.py") for name in imports(path)}
    assert names
    prefixes = tuple(f"{forbidden}." for forbidden in FORBIDDEN[part])
    assert [name for name in names if f"{name}.".startswith(prefixes)] == []


@pytest.mark.parametrize("module", ["vlgraft.cli", "stages.snapshot", "flows.pipeline"])
def test_quick_commands_import_nothing_heavy(module):
    loaded = python(f"import sys, {module}; print(*sys.modules)").split()
    assert not {"torch", "transformers", "datasets", "mlflow"} & set(loaded)


def test_library_knows_nothing_of_the_demo_data():
    assert not [path for path in ROOT.glob("src/**/*.py") if "digits" in path.read_text()]


@pytest.mark.parametrize("package", ["stages", "flows"])
def test_telemetry_is_off_by_the_account_of_each_dependency(package):
    code = f"""
import {package}
from dvc.analytics import is_enabled
from huggingface_hub.constants import HF_HUB_DISABLE_TELEMETRY
from mlflow.telemetry import get_telemetry_client
from prefect.settings import get_current_settings
prefect = get_current_settings()
print(is_enabled(), not HF_HUB_DISABLE_TELEMETRY, get_telemetry_client() is not None,
      prefect.server.analytics_enabled, prefect.cloud.enable_orchestration_telemetry)
"""
    bare = {name: os.environ[name] for name in ("PATH", "HOME")}
    assert python(code, env=bare).split() == ["False"] * 5
