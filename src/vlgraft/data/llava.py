"""Reads LLaVA-style rows from a JSON array or from JSON Lines."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlgraft.data.records import IMAGE_PLACEHOLDER, Record, Rejection, Role, Turn, UnusableRow
from vlgraft.errors import UserError

ROLES: dict[str, Role] = {
    "system": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
}
PICTURE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


def read_llava(path: Path, image_folder: Path) -> Iterator[Record | Rejection]:
    for row, fields in enumerate(_json_rows(path)):
        try:
            turns, names = _conversation(fields)
        except UnusableRow as error:
            yield Rejection(row, str(error))
        else:
            yield Record(row, turns, tuple(str(image_folder / name) for name in names))


def _json_rows(path: Path) -> Iterator[Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    # Numbers stay as they were typed: the answer 3.10 is not the answer 3.1.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
    # An array and JSON Lines are both a run of JSON values with white space between them.
    end = 0
    while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}."
            ) from None
        except RecursionError:
            raise UserError(f"{path} is nested too deeply to hold conversations.") from None
        yield from value if isinstance(value, list) else [value]


def _conversation(row: Any) -> tuple[tuple[Turn, ...], list[str]]:
    fields = _by_lower_case_key(row)
    messages = fields.get("conversations")
    if not isinstance(messages, list):
        raise UnusableRow('it has no "conversations" list')
    turns = [_turn(message) for message in messages]
    if fields.get("system"):
        turns.insert(0, Turn("system", (_text(fields["system"]),)))
    roles = [turn.role for turn in turns if turn.role != "system"]
    if "assistant" not in roles:
        raise UnusableRow("it has no assistant turn")
    if roles[0] != "user":
        raise UnusableRow("an answer comes before the first question")

    names = fields.get("image") or fields.get("images") or []
    names = names if isinstance(names, list) else [names]
    if not all(isinstance(name, str) and name for name in names):
        raise UnusableRow('"image" should be a path or a list of paths')
    if not names and (key := _key_with_a_picture(fields)):
        raise UnusableRow(f'it has no "image", but "{key}" names one. Rename that key')
    return _place_images(turns, len(names)), [_text(name) for name in names]


def _key_with_a_picture(fields: dict[str, Any]) -> str | None:
    for key, value in fields.items():
        first = value[0] if isinstance(value, list) and value else value
        if key != "id" and isinstance(first, str) and first.lower().endswith(PICTURE_SUFFIXES):
            return key
    return None


def _turn(message: Any) -> Turn:
    fields = _by_lower_case_key(message)
    if "from" not in fields or fields.get("value") is None:
        raise UnusableRow('a turn lacks "from" or "value"')
    role = ROLES.get(str(fields["from"]).strip().lower())
    if role is None:
        raise UnusableRow(f"the speaker {fields['from']!r} is not one of {', '.join(ROLES)}")
    text = _text(fields["value"])
    if role == "assistant" and not text.strip():
        raise UnusableRow("an answer is empty")
    return Turn(role, (text,))


def _place_images(turns: list[Turn], num_images: int) -> tuple[Turn, ...]:
    """Decides which `<image>` stands for an image. Those in answers never do."""
    questions = [index for index, turn in enumerate(turns) if turn.role == "user"]
    texts = [turns[index].text for index in questions]
    num_placeholders = sum(text.count(IMAGE_PLACEHOLDER) for text in texts)
    if num_images == 0:
        # Inside a sentence it is a word. At either end of a line it marks an image that was lost.
        lines = [line.strip() for text in texts for line in text.split("\n")]
        if any(
            each.startswith(IMAGE_PLACEHOLDER) or each.endswith(IMAGE_PLACEHOLDER) for each in lines
        ):
            raise UnusableRow(f"it has an {IMAGE_PLACEHOLDER} placeholder but no image")
    elif num_placeholders == 0:
        turns[questions[0]] = Turn("user", ("",) * num_images + (texts[0],))
    elif num_placeholders == num_images:
        for index, text in zip(questions, texts, strict=True):
            turns[index] = Turn("user", tuple(text.split(IMAGE_PLACEHOLDER)))
    else:
        raise UnusableRow(
            f"it has {num_placeholders} {IMAGE_PLACEHOLDER} placeholder(s) "
            f"but {num_images} image(s)"
        )
    return tuple(turns)


def _by_lower_case_key(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UnusableRow("a row or turn is not a JSON object")
    return {key.strip().lower(): field for key, field in value.items()}


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str):
        raise UnusableRow("a turn holds a list or an object instead of text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UnusableRow("it holds half of a Unicode surrogate pair") from None
    return value
