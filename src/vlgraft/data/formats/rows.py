"""Recognises the format of each row from its columns, so that one file may mix several."""

from pathlib import Path
from typing import Any

from vlgraft.data.formats.cells import Found, cell, cell_list, texts_of
from vlgraft.data.formats.columns import Columns, names_a_picture, plain_keys
from vlgraft.data.formats.guards import IMAGE_IDS, check_dialogue, check_no_image_is_lost
from vlgraft.data.formats.messages import is_message, place_images, read_messages, text_turn
from vlgraft.data.formats.pictures import locate_image
from vlgraft.data.formats.questions import is_exchange, read_exchange
from vlgraft.data.formats.values import LIST_OF_STRINGS, as_json, as_list, as_text, unpacked
from vlgraft.data.passages import text_passages
from vlgraft.data.records import BLANK, Dialogue, Origin, Record, Turn, UnusableRow

FORMAT_NAMES = {
    "conversations": "LLaVA or ShareGPT conversations",
    "messages": "OpenAI messages",
    "texts": "The Cauldron's conversations",
    "instruction": "Alpaca instructions",
}


class RowParser:
    def __init__(self, columns: Columns, prompt: str, cache: Path) -> None:
        self._columns, self._prompt, self._cache = columns, prompt, cache

    def parse(self, row: Any, origin: Origin, image_folder: str) -> tuple[str, list[Record]]:
        """The name of the row's format, and its records."""
        if isinstance(row, list) and row and is_message(row[0]):
            row = {self._columns.mapped.get("messages", "messages"): row}
        fields = plain_keys(row)
        found = self._columns.by_purpose(fields)
        if cell(found, "media"):
            raise UnusableRow(f'it has "{found["media"][0]}", and only images are supported')
        images = cell_list(found, "image")
        if images and found["image"][0] in IMAGE_IDS and not names_a_picture(images):
            images = [f"{as_text(each)}.jpg" for each in images]  # As in TextVQA and GQA.

        references: list[str] = []
        if cell(found, "messages"):
            name = FORMAT_NAMES.get(found["messages"][0], "conversations")
            dialogues = [read_messages(found["messages"][1])]
        elif all(value in ("", []) or str(value).isspace() for _, value in found.values()):
            raise UnusableRow(self._why_empty(fields, found))
        elif is_exchange(found):
            name = FORMAT_NAMES.get(found.get("question", " ")[0], "questions and answers")
            turns, parts, references = read_exchange(found, fields)
            dialogues = [(turns, parts)]
        elif "image" in found or "caption" in found:
            name = "captions"
            question = text_turn("user", self._prompt)
            dialogues = [
                ([question, text_turn("assistant", each)], []) for each in _captions(found)
            ]
            if not images:
                check_no_image_is_lost(fields, found)
                raise UnusableRow("it has a caption but no image")
        elif "text" in found:
            check_no_image_is_lost(fields, found)
            return "documents", list(text_passages([as_text(found["text"][1])], origin))
        else:
            raise UnusableRow(self._why_empty(fields, found))

        records: list[Record] = []
        for turns, parts in dialogues:
            if system := cell(found, "system"):
                _add_system_turn(turns, system)
            check_dialogue(turns, fields)
            own = _assign_images(turns, parts, images)
            if not own:
                check_no_image_is_lost(fields, found, turns)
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


def _captions(found: Found) -> list[str]:
    values = cell_list(found, "caption") or cell_list(found, "text")
    if len(values) == 1 and isinstance(values[0], str) and LIST_OF_STRINGS.fullmatch(values[0]):
        values = unpacked(values[0])
    if not (captions := [text.strip() for text in texts_of(values, ("caption", "raw", "text"))]):
        raise UnusableRow("it has an image but no caption. Name that column in `columns`")
    return captions


def _add_system_turn(turns: list[Turn], system: Any) -> None:
    turn = text_turn("system", system)
    if not turns or turns[0].role != "system":
        turns.insert(0, turn)
    elif turns[0] != turn:
        raise UnusableRow("it has one system prompt in a column and another among its turns")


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


def _tools(found: Found) -> str:
    if not (tools := unpacked(cell(found, "tools"))):
        return ""
    schemas = map(plain_keys, map(unpacked, as_list(tools)))
    return as_json(
        [each if "function" in each else {"type": "function", "function": each} for each in schemas]
    )
