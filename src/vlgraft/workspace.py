"""Asks DVC for the workspace's graph, and has it run one stage."""

import os
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pydot

from vlgraft.errors import UserError
from vlgraft.reports import DEFER_SUMMARY_VARIABLE

DVC = [sys.executable, "-m", "dvc"]


def stage_graph() -> dict[str, list[str]]:
    """Each stage with those that it waits for, in an order in which they can run."""
    result = subprocess.run([*DVC, "dag", "--dot"], capture_output=True, text=True)
    graphs = None if result.returncode else pydot.graph_from_dot_data(result.stdout)
    if not graphs:
        raise UserError(f"DVC cannot read the pipeline. {result.stderr.strip()}")
    upstream: dict[str, list[str]] = {
        node.get_name().strip('"'): [] for node in graphs[0].get_nodes()
    }
    for edge in graphs[0].get_edges():
        upstream[str(edge.get_destination()).strip('"')].append(str(edge.get_source()).strip('"'))
    return {stage: upstream[stage] for stage in TopologicalSorter(upstream).static_order()}


def reproduce(stage: str) -> None:
    """Runs the stage unless DVC finds it up to date or in its cache."""
    # `dvc.yaml` says `python`, which must mean this one even if its environment is not activated.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = os.environ | {"PATH": search_path, DEFER_SUMMARY_VARIABLE: "1"}
    if subprocess.call([*DVC, "repro", "--quiet", "--single-item", stage], env=environment):
        raise UserError(f"The stage {stage} failed.")
