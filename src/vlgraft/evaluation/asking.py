"""Puts the test sets to the model, its controls and the baseline. Each device takes a share."""

import gc
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image

from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.config.schema import Settings
from vlgraft.data.images import pixel_digest
from vlgraft.data.records import ImageFile, UnusableRow
from vlgraft.data.rows import Row
from vlgraft.evaluation.baseline import BaselineModel
from vlgraft.evaluation.questions import Question, prompt_key
from vlgraft.evaluation.responder import Cache, Responder
from vlgraft.evaluation.results import BASELINE, BEFORE, BLANK, MODEL, SHUFFLED, TITLES, Response
from vlgraft.model.bundle import load_bundle
from vlgraft.model.device import local_device, resolve_precision
from vlgraft.model.graft import Graft
from vlgraft.model.stock import load_export

Swap = dict[str, ImageFile]  # For each image's digest, the one to show instead.
Responses = dict[str, dict[str, list[Response]]]  # For each test set, each subject's.


@dataclass(frozen=True)
class Subjects:
    export: Path
    before: Path | BaseModels | None = None  # The bundle, or else the models, that were fine-tuned.
    baseline: Pretrained | None = None


@dataclass(frozen=True)
class Exam:
    """A test set, or one device's share of it."""

    name: str
    questions: list[Question]
    swaps: dict[str, Swap]  # For each control that changes the images.
    limit: int  # The most tokens to generate. 0 asks only for losses.


def ask_everyone(
    exams: list[Exam], subjects: Subjects, settings: Settings, cache: Cache
) -> Responses:
    """One model is in memory at a time."""
    found: Responses = {exam.name: {} for exam in exams}
    rows = (question.row for exam in exams for question in exam.questions)
    longest = max((row.longest_sequence for row in rows), default=0)
    longest += settings.evaluate.max_new_tokens + settings.model.num_prompt_tokens
    device, trust = local_device(), settings.model.trust_remote_code

    if subjects.baseline:  # First, as its settings can only be checked by loading it.
        options = settings.evaluate.baseline.processor or {}
        baseline = BaselineModel(subjects.baseline, options, bool(settings.model.vision))
        for exam in exams:
            label = _label(exam, BASELINE)
            found[exam.name][BASELINE] = baseline.respond(exam.questions, exam.limit, label)
        del baseline
        _free_memory()

    responder = Responder.of_export(load_export(subjects.export, device, trust), longest, cache)
    for exam in exams:
        for subject in (MODEL, *exam.swaps):
            found[exam.name][subject] = _respond(responder, exam, subject)
    del responder
    _free_memory()

    if subjects.before and BEFORE in settings.evaluate.controls:
        responder = Responder.of_graft(_load_graft(subjects.before, settings), longest, cache)
        for exam in exams:
            found[exam.name][BEFORE] = _respond(responder, exam, BEFORE)
        del responder
        _free_memory()

    return found


def image_swaps(
    questions: Sequence[Question], controls: Sequence[str], seed: int, scratch: Path
) -> dict[str, Swap]:
    """No image is shuffled onto itself, so that control needs two."""
    images = list({x.digest: x for each in questions for x in each.row.images}.values())
    swaps = {}
    if SHUFFLED in controls and len(images) > 1:
        cycle = [images[index] for index in np.random.default_rng(seed).permutation(len(images))]
        swaps[SHUFFLED] = {image.digest: cycle[index - 1] for index, image in enumerate(cycle)}
    if BLANK in controls and images:
        grey = Image.new("RGB", (64, 64), (128, 128, 128))
        grey.save(path := scratch / "blank.png")
        swaps[BLANK] = {image.digest: ImageFile(str(path), pixel_digest(grey)) for image in images}
    return swaps


def shares(questions: Sequence[Question], num_devices: int) -> list[list[int]]:
    """Each question goes to one device, with all the others that begin with its image."""
    keys = [prompt_key(each.row) for each in questions]
    owners: dict[object, int] = {}
    found: list[list[int]] = [[] for _ in range(num_devices)]
    for place, index in enumerate(sorted(range(len(keys)), key=keys.__getitem__)):
        key = keys[index][0][:1] or keys[index]
        found[owners.setdefault(key, place * num_devices // len(keys))].append(index)
    return found


def _respond(responder: Responder, exam: Exam, subject: str) -> list[Response]:
    questions, swap = exam.questions, exam.swaps.get(subject, {})
    options = [list(_option_rows(responder, each)) if exam.limit else [] for each in questions]
    rows = [each.row for each in questions] + [row for own in options for row in own if row]
    rows = [replace(row, images=[swap.get(x.digest, x) for x in row.images]) for row in rows]
    limits = [exam.limit * bool(each.turns) for each in questions]
    limits += [0] * (len(rows) - len(limits))
    replies = iter(responder.reply(rows, limits, _label(exam, subject)))
    return [
        Response(loss, text, [next(replies).loss if row else math.inf for row in own], soft_prompt)
        for (loss, text, soft_prompt), own in zip(
            list(islice(replies, len(questions))), options, strict=True
        )
    ]


def _option_rows(responder: Responder, question: Question) -> Iterator[Row | None]:
    """None for an option that the model could not write."""
    for answer in question.choice.answers if question.choice else ():
        turns, images = question.turns, question.row.images
        try:
            yield responder.row_encoder.answer_row(turns, images, answer, question.tools)
        except UnusableRow:
            yield None


def _load_graft(start: Path | BaseModels, settings: Settings) -> Graft:
    if isinstance(start, Path):
        return load_bundle(start, local_device(), settings.model.trust_remote_code)
    precision = resolve_precision(settings.model.precision)
    return Graft.from_base_models(start, precision, local_device(), settings.seed)


def _label(exam: Exam, subject: str) -> str:
    return f"Answering {exam.name}" + (f", {TITLES[subject]}" if subject != MODEL else "")


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
