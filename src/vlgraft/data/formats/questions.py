"""Rows with one question and its answers: Alpaca, VQA, multiple choice."""

import string
from collections import Counter
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from vlgraft.data.formats.cells import Found, cell, cell_list, texts_of
from vlgraft.data.formats.messages import is_message, read_messages, text_turn
from vlgraft.data.formats.values import as_list, as_text, unpacked
from vlgraft.data.records import Turn, UnusableRow


def is_exchange(found: Found) -> bool:
    """Beside a finished caption or document, a `prompt` only tells how that was made."""
    is_finished = "caption" in found or "text" in found
    asked = found.get("question", ("", None))[0]
    return "answer" in found or bool(asked and not (is_finished and asked in ("prompt", "query")))


def read_exchange(found: Found, fields: dict[str, Any]) -> tuple[list[Turn], list[Any], list[str]]:
    """One question and its answer, with the accepted answers if there are several."""
    question, context, answer = (cell(found, each) for each in ("question", "context", "answer"))
    if isinstance(question, list) and is_message(question[0]):  # TRL's prompt and completion.
        turns, parts = read_messages(question)
        turns = [replace(turn, is_answer=False) for turn in turns]
        is_dialogue = isinstance(answer, list) and is_message(answer[0])
        more, more_parts = read_messages(answer) if is_dialogue else ([_answer(answer)], [])
        return turns + more, parts + more_parts, []

    texts = [text for each in (question, context) if each is not None and (text := as_text(each))]
    if not texts:
        raise UnusableRow("it has an answer but no question. Name that column in `columns`")
    if isinstance(answer, list) and found["answer"][0] in ("output", "response", "completion"):
        raise UnusableRow(f'its "{found["answer"][0]}" is a list. Write it as text')
    answers = texts_of(cell_list(found, "answer"), ("answer", "text"))
    # The commonest is the one to train on.
    turn = _answer(Counter(answers).most_common(1)[0][0] if answers else None)
    if choices := unpacked(cell(found, "choices")) or _letter_columns(fields, turn.text):
        texts[-1] += _lettered(choices, turn.text)
    turns = [
        text_turn(role, text)  # type: ignore[arg-type]
        for pair in as_list(unpacked(cell(found, "history") or []))
        for role, text in zip(("user", "assistant"), _pair(pair), strict=True)
    ]
    turns += [text_turn("user", "\n\n".join(texts)), turn]
    return turns, [], answers if len(answers) > 1 else []


def _answer(value: Any) -> Turn:
    if value is None:
        raise UnusableRow("it has a question but no answer")
    return text_turn("assistant", value)


def _pair(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise UnusableRow('its "history" is not a list of [question, answer] pairs')
    return list(value)


def _letter_columns(fields: dict[str, Any], answer: str) -> dict[str, Any]:
    """MMBench and many quizzes have a column for each choice: A, B, C and so on."""
    letters = list(takewhile(lambda x: fields.get(x, "") != "", string.ascii_lowercase))
    is_choice = len(letters) > 1 and answer.strip().lower() in letters  # Or they are operands.
    return {letter.upper(): fields[letter] for letter in letters} if is_choice else {}


def _lettered(choices: Any, answer: str) -> str:
    if isinstance(choices, str):
        return f"\n{choices}"
    if isinstance(choices, dict) and "text" not in choices:
        labelled = {label: as_text(text) for label, text in choices.items()}
    else:
        texts = texts_of(as_list(choices), ("text",))
        if len(texts) > 26:
            raise UnusableRow("it has more choices than there are letters")
        labelled = dict(zip(string.ascii_uppercase, texts, strict=False))
    if answer.isdecimal() and answer not in labelled and float(answer) <= len(labelled):
        raise UnusableRow(
            f"its answer {answer} may count choices from 0 or from 1. Give the letter or the text"
        )
    return "".join(f"\n{label}. {text}" for label, text in labelled.items())
