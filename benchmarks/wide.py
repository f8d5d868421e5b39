"""Times the other features, small and large: `python -m benchmarks.wide [data|model|methods]`.

Large is ten times the demo: in rows, in test questions, in rows for a step, or in the language
model's weights. Weights are random and images have 32 pixels, so that no encoder hides the rest.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

from datasets import load_from_disk

from benchmarks import commands
from benchmarks.fixtures import SIZES, write_models, write_rows
from benchmarks.training import FOLDER
from vlgraft import paths
from vlgraft.config.params import parse_settings, read_params, with_values
from vlgraft.snapshot import pinned_models
from vlgraft.sweep.process import run_trial
from vlgraft.sweep.worker import Order
from vlgraft.train.progress import Progress
from vlgraft.train.session import Training
from vlgraft.train.stage import training_for_stage
from vlgraft.trials import create_trial

Timings = Iterator[tuple[str, float]]
HERE = Path()
METHODS: dict[str, dict[str, Any]] = {
    "uniform": {},
    "rank": {"finetune.objective": "rank"},
    "dro": {"finetune.objective": "dro"},
    "four soft prompts": {"model.soft_prompts": 4, "finetune.prompt_loss.contrastive_weight": 0},
}


def init(size: str, num_rows: int, num_questions: int) -> float:
    write_models(models := FOLDER / size, SIZES[size])
    rows = write_rows(FOLDER / f"wide-{num_rows}.jsonl", "questions", num_rows, 10)
    test = write_rows(FOLDER / f"wide-test-{num_questions}.jsonl", "questions", num_questions, 3)
    settings = {"model.vision": FOLDER / "135m/vision", "model.language": models / "language"}
    more = {"model.image_size": 32, "data.test.source": test, "evaluate.max_new_tokens": 4}
    steps = {"finetune.budget": "1 step", "finetune.batch_size": 2}
    return commands.init(HERE, rows, settings | more | steps)


def stages(*names: str) -> float:
    return sum(commands.stage(name, HERE) for name in names)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def new_training(changes: dict[str, Any], progress: Progress | None = None) -> Training:
    settings = parse_settings(with_values(read_params(paths.PARAMS), changes))
    dataset, models = load_from_disk(paths.prepared("finetune")), pinned_models(settings)
    return training_for_stage("finetune", settings, models, None, dataset, progress or Progress())


def data(is_large: bool) -> Timings:
    num_rows, num_questions = (54_000, 1800) if is_large else (60, 18)
    yield "init", init("135m", num_rows, num_questions)
    yield "check", commands.timed("vlgraft", "check", FOLDER / f"wide-{num_rows}.jsonl")
    commands.run("rm", "-rf", paths.CACHE)
    yield (
        "snapshot and prepare",
        stages("snapshot", "tokenizer", "prepare@finetune", "prepare@test"),
    )
    stages("finetune", "merge")
    yield "evaluate, with its three controls", stages("evaluate")
    for rate in (1e-3, 2e-3):  # The first also prepares the data.
        params = with_values(read_params(paths.PARAMS), {"finetune.lr": rate})
        folder, order = create_trial(str(rate), params), Order("finetune", ["finetune"])
        started = time.perf_counter()
        if error := run_trial(folder, order, {}):
            sys.exit(error)
    yield "a sweep's trial of one step", time.perf_counter() - started


def model(is_large: bool) -> Timings:
    init("1.4b" if is_large else "135m", 60, 3)
    stages(
        "snapshot", "tokenizer", "prepare@pretrain", "prepare@finetune", "prepare@test", "finetune"
    )
    yield "merge", stages("merge")
    stages("evaluate")
    yield "export", stages("export")
    ask = ["vlgraft", "chat", "--image", FOLDER / "images/0.jpg", "What?", "--max-new-tokens"]
    yield "chat, to the first token", (first := commands.timed(*ask, 1))
    yield "chat, 50 more tokens", commands.timed(*ask, 51) - first
    training = new_training(budget := {"finetune.budget": "2 steps"})
    next(training.run())
    yield "saving a checkpoint", seconds(lambda: training.save(Path("checkpoint")))
    progress, training = training.progress, None  # type: ignore[assignment]

    def resume() -> None:
        with new_training(budget, progress).started(Path("checkpoint")):
            pass

    yield "resuming, with loading the base models", seconds(resume)


def methods(is_large: bool) -> Timings:
    init("135m", 600, 3)
    stages("snapshot", "tokenizer", "prepare@finetune")
    step = {
        "finetune.batch_size": 240 if is_large else 8,
        "finetune.budget": f"{2 - is_large} steps",
    }
    for name, changes in METHODS.items():
        yield f"a step of {name}", list(new_training(step | changes).run())[-1].seconds


def main(chosen: list[str]) -> None:
    write_models(FOLDER / "135m", SIZES["135m"])
    print(f"vlgraft --help: {min(commands.timed('vlgraft', '--help') for _ in range(5))} s")
    for part in (each for each in (data, model, methods) if each.__name__ in chosen or not chosen):
        found = []
        for is_large in (False, True):
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                found.append(dict(part(is_large)))
        for name in found[0]:
            print(f"{name}: {found[0][name]:.1f} s small, {found[1][name]:.1f} s large", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
