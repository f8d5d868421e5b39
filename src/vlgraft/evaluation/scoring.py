"""Evaluation from end to end: read the test sets, have them answered, and grade the answers."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from datasets import Dataset

from vlgraft.config.schema import Settings
from vlgraft.evaluation.asking import Exam, Responses, Subjects, ask_everyone, image_swaps, shares
from vlgraft.evaluation.devices import on_devices
from vlgraft.evaluation.grading import Grading
from vlgraft.evaluation.questions import read_questions
from vlgraft.evaluation.responder import Cache
from vlgraft.evaluation.results import TITLES, Results
from vlgraft.launch import local_devices
from vlgraft.model.stock import exported_tokenizer


class Evaluation(NamedTuple):
    results: Results
    predictions: list[dict[str, Any]]  # One for each assistant turn.


def evaluate(
    subjects: Subjects, datasets: Mapping[str, Dataset], settings: Settings, cache: Cache
) -> Evaluation:
    own, exams = settings.evaluate, []
    tokenizer = exported_tokenizer(subjects.export, settings.model.trust_remote_code)
    with tempfile.TemporaryDirectory() as scratch:
        for name, dataset in datasets.items():
            questions = read_questions(dataset, tokenizer)
            swaps = image_swaps(questions, own.controls, settings.seed, Path(scratch))
            limit = 0 if own.scorings[name].metrics == [] else own.max_new_tokens
            exams.append(Exam(name, questions, swaps, limit))
        responses = _ask_on_every_device(exams, subjects, settings, cache)

    results, predictions = Results({}, subjects.baseline.source if subjects.baseline else None), []
    for exam in exams:
        grading = Grading(exam.questions, responses[exam.name], own.scorings[exam.name])
        results.sets[exam.name] = grading.result(exam.limit, settings.model.soft_prompts)
        predictions += [{"set": exam.name} | line for line in grading.predictions()]
    return Evaluation(results, predictions)


def _ask_on_every_device(
    exams: list[Exam], subjects: Subjects, settings: Settings, cache: Cache
) -> Responses:
    num_devices = len(local_devices(settings.hardware.num_devices))
    places = {exam.name: shares(exam.questions, num_devices) for exam in exams}
    work = [
        [
            replace(x, questions=[x.questions[index] for index in places[x.name][rank]])
            for x in exams
        ]
        for rank in range(num_devices)
    ]
    parts = on_devices(
        partial(ask_everyone, subjects=subjects, settings=settings, cache=cache), work
    )
    whole: Responses = {name: {} for name in places}
    for name, own in places.items():
        indices = [index for share in own for index in share]
        for subject in filter(parts[0][name].__contains__, TITLES):
            found = (response for part in parts for response in part[name][subject])
            by_index = dict(zip(indices, found, strict=True))
            whole[name][subject] = [by_index[index] for index in range(len(indices))]
    return whole
