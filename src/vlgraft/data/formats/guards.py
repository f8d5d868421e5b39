"""Rejects rows that could be trained on, but not as their authors meant."""

import re
from collections.abc import Sequence
from typing import Any

from vlgraft.data.formats.cells import Found
from vlgraft.data.formats.columns import names_a_picture
from vlgraft.data.limits import MAX_DIALOGUE_CHARACTERS
from vlgraft.data.records import Turn, UnusableRow

IMAGE_IDS = ("image_id", "imageid", "img_id")
QWEN_IMAGE = re.compile(r"<img>[^<>\n]+\.\w{3,4}</img>")


def check_dialogue(turns: list[Turn], fields: dict[str, Any]) -> None:
    if fields.get("kto_tag") is False or fields.get("label") is False:
        raise UnusableRow("it is marked as a bad answer")
    if "chosen" in fields and turns and not turns[-1].is_answer:
        raise UnusableRow("it is a preference pair, with its last answer in another column")
    if "objects" in fields and any("<bbox>" in turn.text for turn in turns):
        raise UnusableRow('its <bbox> placeholders need the boxes of "objects" written out')
    if not any(turn.is_answer for turn in turns):
        raise UnusableRow("it has no assistant turn to train on")
    if next(turn.role for turn in turns if turn.role != "system") != "user":
        raise UnusableRow("an answer comes before the first question")
    size = sum([len(part) + len(turn.extras) for turn in turns for part in turn.parts])
    if size > MAX_DIALOGUE_CHARACTERS:
        raise UnusableRow(f"its turns have more than {MAX_DIALOGUE_CHARACTERS:,} characters")


def check_no_image_is_lost(
    fields: dict[str, Any], found: Found, turns: Sequence[Turn] = ()
) -> None:
    """A row that seems to be about an image must not be trained on without it."""
    used = {name for name, _ in found.values()}
    for name, value in fields.items():
        if name in IMAGE_IDS and value != "":
            raise UnusableRow(f'it has an "{name}" but no image. Name its file in `columns`')
        if name != "id" and name not in used and names_a_picture(value):
            raise UnusableRow(f'it has no "image", but "{name}" names one. Say so in `columns`')
    if any(QWEN_IMAGE.search(turn.parts[0]) for turn in turns):
        raise UnusableRow('it names an image in <img> tags. Put it in an "image" column')
