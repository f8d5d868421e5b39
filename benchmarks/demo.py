"""Times the demo in a new workspace: `python -m benchmarks.demo [KEY=VALUE]...`.

Run it once beforehand, or `make run`, so that downloads are not counted.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path


def timed_repro(workspace: Path) -> dict[str, float]:
    """Seconds for each stage that ran, DVC's hashing of its outputs included, and in total."""
    marks = [("start", time.perf_counter())]
    with subprocess.Popen(
        ["dvc", "repro"], cwd=workspace, stdout=subprocess.PIPE, text=True
    ) as dvc:
        for line in dvc.stdout or ():
            if match := re.match(r"Running stage '(.+)'", line):
                marks.append((match[1], time.perf_counter()))
    if dvc.returncode:
        sys.exit(dvc.returncode)
    marks.append(("end", time.perf_counter()))
    seconds = {name: round(end - start, 1) for (name, start), (_, end) in pairwise(marks)}
    return seconds | {"total": round(marks[-1][1] - marks[0][1], 1)}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"--set={pair}" for pair in sys.argv[1:]]
        subprocess.run(["vlgraft", "init", folder, *overrides], check=True, capture_output=True)
        workspace = Path(folder)
        results = {"first": timed_repro(workspace), "second": timed_repro(workspace)}
        for stage in ("pretrain", "finetune", "evaluate"):
            results[stage] = json.loads((workspace / f"reports/{stage}.json").read_text())
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
