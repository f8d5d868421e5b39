"""MLflow runs in the workspace's own store."""

import subprocess
import sys

LOG_A_RUN = """
from vlgraft.config.schema import Settings
from vlgraft.tracking import tracked_run

with tracked_run("prepare", Settings()):
    pass
"""


def test_moved_workspace_keeps_its_artifacts_to_itself(tmp_path):
    (tmp_path / "old").mkdir()
    subprocess.run([sys.executable, "-c", LOG_A_RUN], cwd=tmp_path / "old", check=True)
    (tmp_path / "old").rename(tmp_path / "new place")
    subprocess.run([sys.executable, "-c", LOG_A_RUN], cwd=tmp_path / "new place", check=True)
    assert not (tmp_path / "old").exists()
    assert len(list(tmp_path.glob("new place/mlruns/*/*/artifacts/settings.json"))) == 2
