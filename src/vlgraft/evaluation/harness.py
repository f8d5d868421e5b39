"""Hands the model to lmms-eval or lm-eval, and reads back their scores."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlgraft.config.schema import Settings
from vlgraft.errors import UserError, first_line
from vlgraft.evaluation.responder import Cache, Responder
from vlgraft.evaluation.results import Score, Scores
from vlgraft.model.device import local_device
from vlgraft.model.stock import load_export

LOGGERS = ("lm_eval", "lmms_eval", "lm-eval")
LM_EVAL_BATCH_SIZE = 8
STANDARD_ERRORS_IN_INTERVAL = 1.96


def run_benchmarks(folder: Path, settings: Settings, cache: Cache) -> dict[str, Scores]:
    own = settings.evaluate.benchmarks
    include = own.include and str(Path(own.include).expanduser())
    export = load_export(folder, local_device(), settings.model.trust_remote_code)
    with _explained(settings.harness):
        if settings.model.vision:
            from lmms_eval.evaluator import simple_evaluate
            from lmms_eval.tasks import TaskManager
            from loguru import logger

            from vlgraft.evaluation.lmms_model import LmmsModel

            logger.disable("lmms_eval")
            longest = settings.data.max_length + settings.evaluate.max_new_tokens
            responder = Responder.of_export(export, longest, cache)
            model = LmmsModel(responder, settings.evaluate.max_new_tokens)
        else:
            from lm_eval.evaluator import simple_evaluate
            from lm_eval.models.huggingface import HFLM
            from lm_eval.tasks import TaskManager

            model = HFLM(export.model, tokenizer=export.processor, batch_size=LM_EVAL_BATCH_SIZE)

        # Listing the thousands of tasks that ship takes longer than running a small one.
        manager = include and TaskManager(include_path=include, include_defaults=False)
        if not manager or not set(own.tasks) <= set(manager.all_tasks):
            manager = TaskManager(include_path=include)
        if unknown := [task for task in own.tasks if task not in manager.all_tasks]:
            raise UserError(f"evaluate.benchmarks.tasks: {settings.harness} has no {unknown[0]}.")
        output = simple_evaluate(model, tasks=own.tasks, task_manager=manager, limit=own.limit)
    counts = {task: each["effective"] for task, each in output.get("n-samples", {}).items()}
    found = {task: _scores(own, counts.get(task, 0)) for task, own in output["results"].items()}
    return {_plain(task): scores for task, scores in found.items() if scores}


def _scores(numbers: dict[str, Any], count: int) -> Scores:
    """The harness names each as `metric,filter`, and its standard error `metric_stderr,filter`."""
    known = {x: float(value) for x, value in numbers.items() if "," in x and _is_number(value)}
    scores = {}
    for key, value in known.items():
        metric, _, how = key.partition(",")
        if "_stderr" not in metric:
            margin = STANDARD_ERRORS_IN_INTERVAL * known.get(f"{metric}_stderr,{how}", 0)
            spread = (value - margin, value + margin) if margin else None
            scores[_plain(key.removesuffix(",none"))] = Score(value, count, spread)
    return scores


def _is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except TypeError:
        return False


def _plain(name: str) -> str:
    """MLflow refuses most other characters in a metric's name."""
    return re.sub(r"[^\w.-]+", "_", name)


@contextmanager
def _explained(harness: str) -> Iterator[None]:
    """A task runs code and downloads data of its own, so it can fail in any way."""
    for name in LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        root = error.__cause__ or error  # lmms-eval wraps what it has retried.
        cause = f"{type(root).__name__}: {first_line(root)}"
        raise UserError(f"evaluate.benchmarks: {harness} failed with {cause}") from None
