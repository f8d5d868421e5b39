"""Each method beside its baseline: `python benchmarks/methods.py WORKSPACE [EXPERIMENT]...`.

WORKSPACE comes from `vlgraft init`. A variant with several candidate settings takes the one with
the least validation loss on seed 0. Finished trials are reused, so the script can be restarted.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from vlgraft.config.params import parse_overrides
from vlgraft.trials import trial_name

SEEDS = (0, 1, 2)
PLAIN = "finetune.sophia={}"

# For each experiment: the scores to show, and each variant's candidates.
COMPARISONS = {
    "text-pretrain": (
        ["loss", "bits_per_byte", "seconds"],
        {
            "adamw": [f"{PLAIN} finetune.optimizer=adamw finetune.lr={x}e-3" for x in (1, 2, 4, 8)],
            "schedule_free": [
                f"{PLAIN} finetune.optimizer=schedule_free finetune.lr={x}e-3"
                for x in (2, 4, 8, 16)
            ],
            "sophia": [
                f"finetune.lr={x}e-3 finetune.sophia.rho={rho}" for x in (1, 3) for rho in (0.05, 2)
            ],
        },
    ),
    "hard-focus": (
        ["exact_match", "loss", "seconds"],
        {
            "uniform": ["finetune.objective=uniform"],
            "rank, hardest half": ["finetune.objective=rank"],
            "rank, easiest half": ["finetune.objective=rank finetune.rank.portion=1"],
            "dro": ["finetune.objective=dro"],
        },
    ),
    "persona-prompts": (
        ["exact_match", "loss", "seconds"],
        {"one prompt": ["model.soft_prompts=1"], "four prompts": ["model.soft_prompts=4"]},
    ),
}


def trial(workspace: Path, experiment: str, settings: str, seed: int) -> dict[str, Any]:
    pairs = [*settings.split(), f"seed={seed}"]
    reports = workspace / "runs" / trial_name(experiment, parse_overrides(pairs)) / "reports"
    if not (reports / "evaluate.json").exists():
        command = ["vlgraft", "run", experiment, *(f"--set={pair}" for pair in pairs)]
        one_core = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, cwd=workspace, env=one_core, check=True, stdout=sys.stderr)
    training, test = (
        json.loads((reports / f"{x}.json").read_text()) for x in ("finetune", "evaluate")
    )
    return training | test


def compare(workspace: Path, experiment: str, cores: ThreadPoolExecutor) -> None:
    names, variants = COMPARISONS[experiment]

    def run(jobs: list[tuple[str, int]]) -> dict[tuple[str, int], dict[str, Any]]:
        results = cores.map(lambda job: trial(workspace, experiment, *job), jobs)
        return dict(zip(jobs, results, strict=True))

    first = run([(each, 0) for candidates in variants.values() for each in candidates])
    losses = {each: result.get("val_loss", 0) for (each, _), result in first.items()}
    chosen = {label: min(each, key=losses.__getitem__) for label, each in variants.items()}
    results = run([(each, seed) for each in chosen.values() for seed in SEEDS])
    print(f"\n{experiment}: mean ± deviation of {', '.join(names)}")
    for label, settings in chosen.items():
        columns = ([results[settings, seed][name] for seed in SEEDS] for name in names)
        cells = (f"{fmean(each):.3f} ± {stdev(each):.3f}" for each in columns)
        print("", label, *cells, settings, "", sep=" | ", flush=True)


def main() -> None:
    with ThreadPoolExecutor(os.cpu_count()) as cores:
        for experiment in sys.argv[2:] or COMPARISONS:
            compare(Path(sys.argv[1]), experiment, cores)


if __name__ == "__main__":
    main()
