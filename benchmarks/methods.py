"""Each method beside its baseline: `python -m benchmarks.methods WORKSPACE [EXPERIMENT]...`.

WORKSPACE comes from `vlgraft init`. A variant with several candidate settings takes the one with
the least validation loss on seed 0. Finished trials are reused, so the script can be restarted.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, stdev
from typing import Any

from vlgraft.config.params import parse_overrides
from vlgraft.plan import plan_run
from vlgraft.sweep.process import run_trial
from vlgraft.sweep.worker import Order
from vlgraft.trials import create_trial, trial_name

SEEDS = (0, 1, 2)
ONE_CORE = {"OMP_NUM_THREADS": "1"}

# For each experiment: the scores to show, and each variant's candidates.
COMPARISONS = {
    "text-pretrain": (
        ["loss", "bits_per_byte"],
        {
            "adamw": [f"finetune.optimizer=adamw finetune.lr={x}e-3" for x in (1, 2, 4, 8)],
            "schedule_free": [
                f"finetune.optimizer=schedule_free finetune.lr={x}e-3" for x in (2, 4, 8, 16)
            ],
            "sophia": [
                f"finetune.lr={x}e-3 finetune.sophia.rho={rho}"
                for x in (0.25, 0.5, 1, 3)
                for rho in (0.05, 2)
            ],
        },
    ),
    "hard-focus": (
        ["exact_match", "loss"],
        {
            "uniform": ["finetune.objective=uniform"],
            "rank, hardest half": ["finetune.objective=rank"],
            "rank, easiest half": ["finetune.objective=rank finetune.rank.portion=1"],
            "dro": ["finetune.objective=dro"],
        },
    ),
    "persona-prompts": (
        ["exact_match", "loss"],
        {"one prompt": ["model.soft_prompts=1"], "four prompts": ["model.soft_prompts=4"]},
    ),
}


def trial(experiment: str, settings: str, seed: int) -> dict[str, Any]:
    pairs = [*settings.split(), f"seed={seed}"]
    changes = parse_overrides(pairs)
    folder = create_trial(trial_name(experiment, changes), plan_run(experiment, pairs).params)
    if error := run_trial(folder, Order("evaluate", ["finetune", "merge", "evaluate"]), ONE_CORE):
        sys.exit(error)
    reports = folder / "reports"
    training, test = (
        json.loads((reports / f"{x}.json").read_text()) for x in ("finetune", "evaluate")
    )
    return training | test


def compare(experiment: str, cores: ThreadPoolExecutor) -> None:
    names, variants = COMPARISONS[experiment]

    def run(jobs: list[tuple[str, int]]) -> dict[tuple[str, int], dict[str, Any]]:
        results = cores.map(lambda job: trial(experiment, *job), jobs)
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
    os.chdir(sys.argv[1])
    with ThreadPoolExecutor(os.cpu_count()) as cores:
        for experiment in sys.argv[2:] or COMPARISONS:
            compare(experiment, cores)


if __name__ == "__main__":
    main()
