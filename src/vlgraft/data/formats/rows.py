"""Recognises the format of each row from its columns, so that one file may mix several."""

import string
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from vlgraft.data.formats.columns import Columns, names_a_picture, plain_keys
from vlgraft.data.formats.messages import is_message, place_images, read_messages, text_turn
from vlgraft.data.formats.pictures import locate_image
from vlgraft.data.formats.values import as_json, as_list, as_text, unpacked
from vlgraft.data.limits import MAX_DIALOGUE_CHARACTERS
from vlgraft.data.passages import text_passages
from vlgraft.data.records import BLANK, Dialogue, Origin, Record, Turn, UnusableRow

Found = dict[str, tuple[str, Any]]  # For each purpose, the column's name and value.

FORMAT_NAMES = {
    "conversations": "LLaVA or ShareGPT conversations",
    "messages": "OpenAI messages",
    "texts": "The Cauldron's conversations",
    "instruction": "Alpaca instructions",
}
PLURALS = ("answers", "captions", "sentences", "images", "image_paths")


class RowParser:
    def __init__(self, columns: Columns, prompt: str, cache: Path) -> None:
        self._columns, self._prompt, self._cache = columns, prompt, cache

    def parse(self, row: Any, origin: Origin, image_folder: str) -> tuple[str, list[Record]]:
        """The name of the row's format, and its records."""
        if isinstance(row, list) and row and is_message(row[0]):
            row = {self._columns.mapped.get("messages", "messages"): row}
        fields = plain_keys(row)
        found = self._columns.by_purpose(fields)
        if _value(found, "media"):
            raise UnusableRow(f'it has "{found["media"][0]}", and only images are supported')
        images = _listed(found, "image")

        references: list[str] = []
        if _value(found, "messages"):
            name = FORMAT_NAMES.get(found["messages"][0], "conversations")
            dialogues = [read_messages(found["messages"][1])]
        elif all(value in ("", []) or str(value).isspace() for _, value in found.values()):
            raise UnusableRow(self._why_empty(fields, found))
        elif "answer" in found or "question" in found:
            name = FORMAT_NAMES.get(found.get("question", " ")[0], "questions and answers")
            turns, parts, references = _exchange(found)
            dialogues = [(turns, parts)]
        elif "image" in found or "caption" in found:
            name = "captions"
            question = text_turn("user", self._prompt)
            dialogues = [
                ([question, text_turn("assistant", each)], []) for each in _captions(found)
            ]
            if not images:
                raise UnusableRow(_why_no_image(fields) or "it has a caption but no image")
        elif "text" in found:
            # The address of a web page may end in anything.
            if reason := _why_no_image({k: v for k, v in fields.items() if "url" not in k}, found):
                raise UnusableRow(reason)
            return "documents", list(text_passages([as_text(found["text"][1])], origin))
        else:
            raise UnusableRow(self._why_empty(fields, found))

        records: list[Record] = []
        for turns, parts in dialogues:
            if system := _value(found, "system"):
                _add_system_turn(turns, system)
            _check(turns)
            own = _assign_images(turns, parts, images)
            if not own and (reason := _why_no_image(fields, found)):
                raise UnusableRow(reason)
            locations = tuple([locate_image(each, image_folder, self._cache) for each in own])
            records.append(Dialogue(origin, tuple(turns), locations, _tools(found), (*references,)))
        return name, records

    def _why_empty(self, fields: dict[str, Any], found: Found) -> str:
        if all(value in ("", []) for value in fields.values()) or found.keys() == {"text"}:
            return BLANK
        if self._columns.score(fields):
            return f'its "{next(iter(found.values()))[0]}" is empty'
        names = ", ".join(list(fields)[:12])
        return f"its columns ({names}) fit no format. Say which is which in `columns`"


def _exchange(found: Found) -> tuple[list[Turn], list[Any], list[str]]:
    """One question and its answer, with the accepted answers if there are several."""
    question, context, answer = (_value(found, each) for each in ("question", "context", "answer"))
    if isinstance(question, list) and is_message(question[0]):  # TRL's prompt and completion.
        turns, parts = read_messages(question)
        turns = [replace(turn, is_answer=False) for turn in turns]
        is_dialogue = isinstance(answer, list) and is_message(answer[0])
        more, more_parts = read_messages(answer) if is_dialogue else ([_answer(answer)], [])
        return turns + more, parts + more_parts, []

    texts = [text for each in (question, context) if each is not None and (text := as_text(each))]
    if not texts:
        raise UnusableRow("it has an answer but no question. Name that column in `columns`")
    answers = _texts(_listed(found, "answer"), ("answer", "text"))
    # The commonest is the one to train on.
    turn = _answer(Counter(answers).most_common(1)[0][0] if answers else None)
    if choices := unpacked(_value(found, "choices")):
        texts[-1] += _lettered(choices, turn.text)
    turns = [
        text_turn(role, text)  # type: ignore[arg-type]
        for pair in as_list(unpacked(_value(found, "history") or []))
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


def _lettered(choices: Any, answer: str) -> str:
    if isinstance(choices, str):
        return f"\n{choices}"
    if isinstance(choices, dict) and "text" not in choices:
        labelled = {label: as_text(text) for label, text in choices.items()}
    else:
        texts = _texts(as_list(choices), ("text",))
        if len(texts) > 26:
            raise UnusableRow("it has more choices than there are letters")
        labelled = dict(zip(string.ascii_uppercase, texts, strict=False))
    if answer.isdigit() and answer not in (*labelled, *labelled.values()):
        raise UnusableRow(
            f"its answer {answer} may count choices from 0 or from 1. Give the letter or the text"
        )
    return "".join(f"\n{label}. {text}" for label, text in labelled.items())


def _captions(found: Found) -> list[str]:
    values = _listed(found, "caption") or _listed(found, "text")
    if not (captions := [text.strip() for text in _texts(values, ("caption", "raw", "text"))]):
        raise UnusableRow("it has an image but no caption. Name that column in `columns`")
    return captions


def _texts(values: list[Any], keys: tuple[str, ...]) -> list[str]:
    """Each value is a text, or an object that has it under one of the keys."""
    texts = (
        as_text(next((each[key] for key in keys if key in each), each))
        if isinstance(each, dict)
        else as_text(each)
        for each in values
        if each is not None
    )
    return [text for text in texts if text.strip()]


def _add_system_turn(turns: list[Turn], system: Any) -> None:
    turn = text_turn("system", system)
    if not turns or turns[0].role != "system":
        turns.insert(0, turn)
    elif turns[0] != turn:
        raise UnusableRow("it has one system prompt in a column and another among its turns")


def _check(turns: list[Turn]) -> None:
    if not any(turn.is_answer for turn in turns):
        raise UnusableRow("it has no assistant turn to train on")
    if next(turn.role for turn in turns if turn.role != "system") != "user":
        raise UnusableRow("an answer comes before the first question")
    size = sum([len(part) + len(turn.extras) for turn in turns for part in turn.parts])
    if size > MAX_DIALOGUE_CHARACTERS:
        raise UnusableRow(f"its turns have more than {MAX_DIALOGUE_CHARACTERS:,} characters")


def _assign_images(turns: list[Turn], parts: list[Any], images: list[Any]) -> list[Any]:
    """The images in the order that the turns show them. `images` is the row's column."""
    if not parts:
        place_images(turns, len(images))
        return images
    num_marks = parts.count(None)
    # If every part holds its own image, a column can only be their copy.
    if num_marks != len(images) and (num_marks or len(parts) != len(images)):
        raise UnusableRow(f"it has {num_marks} empty image part(s) but {len(images)} image(s)")
    remaining = iter(images)
    return [next(remaining) if part is None else part for part in parts]


def _why_no_image(fields: dict[str, Any], found: Found | None = None) -> str | None:
    """A row that seems to be about an image must not be trained on without it."""
    used = {name for name, _ in (found or {}).values()}
    for name, value in fields.items():
        if name == "image_id" and value != "":
            return 'it has an "image_id" but no image. Name the column of its file in `columns`'
        if name != "id" and name not in used and names_a_picture(value):
            return f'it has no "image", but "{name}" names one. Say so in `columns`'
    return None


def _tools(found: Found) -> str:
    if not (tools := unpacked(_value(found, "tools"))):
        return ""
    schemas = map(plain_keys, map(unpacked, as_list(tools)))
    return as_json(
        [each if "function" in each else {"type": "function", "function": each} for each in schemas]
    )


def _value(found: Found, purpose: str) -> Any:
    """None for an empty cell too."""
    value = found[purpose][1] if purpose in found else None
    return None if value in ("", []) else value


def _listed(found: Found, purpose: str) -> list[Any]:
    if (value := _value(found, purpose)) is None:
        return []
    # Only a plural says that `[1, 2]` is a list, and not the answer itself.
    return as_list(unpacked(value) if found[purpose][0] in PLURALS else value)
