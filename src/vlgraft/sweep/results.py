"""What a sweep found: a ranked table, plots, and the winner."""

import csv
import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from optuna.trial import TrialState

from vlgraft import paths
from vlgraft.console import say
from vlgraft.errors import UserError
from vlgraft.sweep.process import LOG
from vlgraft.sweep.sweep import Sweep
from vlgraft.tracking.run import Run
from vlgraft.trials import WINNER

STATES = {TrialState.COMPLETE: "done", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


def ranking(sweep: Sweep) -> list[dict[str, Any]]:
    """Finished trials from the best down, then pruned ones with their last loss, then failed."""
    trials = sweep.study.optuna.get_trials(states=list(STATES))
    rows = []
    for trial in sorted(trials, key=lambda each: (each.state, each.value or 0)):
        report = trial.user_attrs.get("report", {})
        row = {"trial": trial.number + 1, "state": STATES[trial.state], "val_loss": trial.value}
        row |= {name: report.get(name) for name in ("tokens_per_second", "peak_memory_gb")}
        if "folder" in trial.user_attrs:
            rows.append(
                row | sweep.study.changes(trial.params) | {"folder": trial.user_attrs["folder"]}
            )
    return rows


def cells(rows: list[dict[str, Any]]) -> list[list[str]]:
    """As text to show, under a header."""

    def text(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"
        return value if isinstance(value, str) else "-" if value is None else json.dumps(value)

    names = [name for name in rows[0] if name != "folder"]
    return [names, *([text(row[name]) for name in names] for row in rows)]


def conclude(sweep: Sweep, run: Run) -> list[dict[str, Any]]:
    """Shows and logs the results, and returns the ranking."""
    rows, results = ranking(sweep), sweep.folder / "results"
    results.mkdir(exist_ok=True)
    with (results / "ranking.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    _plot(sweep, results)
    run.log_folder(results, "results")
    table = cells(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    say("\n" + "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table))
    best = rows[0]
    if best["state"] != "done":
        raise UserError(f"No trial finished. The first one's output is in {best['folder']}/{LOG}.")
    run.log_metrics({"val_loss": best["val_loss"]})
    (paths.TRIALS / sweep.name / WINNER).write_text(best["folder"], encoding="utf-8")
    say(f"\nPlots are in {results}. To write the winner to {paths.PARAMS}, with no retraining:")
    say(f"  vlgraft adopt {shlex.quote(sweep.name)}")
    return rows


def _plot(sweep: Sweep, folder: Path) -> None:
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot
    from optuna.visualization import matplotlib as plots

    kinds: dict[str, Any] = {
        "history": plots.plot_optimization_history,
        "importance": plots.plot_param_importances,
        "parallel_coordinates": plots.plot_parallel_coordinate,
    }
    for name, plot in kinds.items():
        with suppress(ValueError, RuntimeError):  # Too few trials finished, or all alike.
            plot(sweep.study.optuna, target_name="validation loss")
            pyplot.savefig(folder / f"{name}.png", dpi=120, bbox_inches="tight")
        pyplot.close("all")
