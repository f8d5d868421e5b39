"""A test set as questions: one for each assistant turn, asked after the true earlier ones."""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any

import msgspec
from datasets import Dataset
from msgspec import Struct
from msgspec.structs import replace

from vlgraft.data.records import Dialogue, Origin, Turn
from vlgraft.data.rows import IMAGE, Answer, Row, read_rows
from vlgraft.data.steps import linked_by_images
from vlgraft.evaluation.choices import Choice, find_choice


class Question(Struct):
    row: Row  # One sequence with one answer: the prompt, and then the reference.
    origin: Origin
    unit: Any  # Questions with the same one are not independent, so they are resampled together.
    num_bytes: int = 0  # Of the text of its targets.
    # A window of a document has none of the rest.
    turns: tuple[Turn, ...] = ()
    tools: str = ""
    reference: str = ""
    references: Sequence[str] = ()
    choice: Choice | None = None
    # Questions with the same prompt and images, as the captions of one image have, get one answer.
    is_repeat: bool = False
    pooled_references: Sequence[str] = ()

    @property
    def text(self) -> str:
        return self.turns[-1].text


def read_questions(dataset: Dataset, tokenizer: Any) -> list[Question]:
    rows, questions = read_rows(dataset, range(len(dataset))), []
    groups, sources = linked_by_images(dataset).tolist(), dataset.data["source"].to_pylist()
    for row, group, source in zip(rows, groups, sources, strict=True):
        unit = (-1, group) if row.images else (source, row.source_row)
        if row.answers[0].reference:
            questions += _turns(row, unit)
        else:
            questions.append(Question(row, msgspec.msgpack.decode(row.record, type=Origin), unit))
    _count_bytes(questions, tokenizer)
    pools: dict[Any, list[str]] = {}
    for each in (question for question in questions if question.turns):
        each.is_repeat = (key := prompt_key(each.row)) in pools
        each.pooled_references = pool = pools.setdefault(key, [])
        pool += each.references
    return questions


def prompt_key(row: Row) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Sorted by this, rows that share most are neighbours."""
    return tuple(x.digest for x in row.images), tuple(row.sequences[0][: row.answers[0].start])


def _turns(row: Row, unit: Any) -> list[Question]:
    dialogue = msgspec.msgpack.decode(row.record, type=Dialogue)
    places = [place for place, turn in enumerate(dialogue.turns) if turn.is_answer]
    questions = []
    for answer, place in zip(row.answers, places, strict=False):  # The row may be cut short.
        ids = row.sequences[answer.sequence][: answer.end]
        answers, images = [Answer(0, answer.start, answer.end)], row.images[: ids.count(IMAGE)]
        own = replace(row, sequences=[ids], answers=answers, images=images, record=b"")
        texts = answer.reference, answer.references or [answer.reference]
        choice = find_choice(answer.question, answer.reference)
        before = dialogue.turns[:place], dialogue.tools
        questions.append(Question(own, dialogue.origin, unit, 0, *before, *texts, choice))
    return questions


def _count_bytes(questions: list[Question], tokenizer: Any) -> None:
    """A document's windows are joined first, as one may end inside a character."""
    for _, run in groupby(questions, lambda each: id(each) if each.turns else each.unit):
        first, *_ = own = list(run)
        spans = (x.row.sequences[0][x.row.answers[0].start : x.row.answers[0].end] for x in own)
        text = tokenizer.decode(list(chain.from_iterable(spans)), skip_special_tokens=True)
        first.num_bytes = len(text.encode())
