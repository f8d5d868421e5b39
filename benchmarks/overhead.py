"""What orchestration costs: `python -m benchmarks.overhead WORKSPACE`.

WORKSPACE is a demo that has been through `dvc repro`, with `vlgraft serve` running in it.
"""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

SWEEP = "learning-rate-grid"


def seconds(workspace: Path, *command: str) -> float:
    started = time.perf_counter()
    subprocess.run(command, cwd=workspace, check=True, stdout=sys.stderr)
    return time.perf_counter() - started


def main() -> None:
    workspace = Path(sys.argv[1])
    cached = median(seconds(workspace, "vlgraft", "run") for _ in range(3))
    total = seconds(workspace, "vlgraft", "run", SWEEP)
    (ranking,) = workspace.glob(f"runs/{SWEEP}/*/results/ranking.csv")
    folders = [
        workspace / row["folder"] for row in csv.DictReader(ranking.read_text().splitlines())
    ]
    steps = sum(json.loads((x / "reports/finetune.json").read_text())["seconds"] for x in folders)
    results = {"cached_run": cached, "sweep": total, "in_steps": steps}
    results["other_per_trial"] = (total - steps) / len(folders)
    print(json.dumps({name: round(value, 1) for name, value in results.items()}))


if __name__ == "__main__":
    main()
