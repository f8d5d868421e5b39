"""Reads a list of messages in any of the usual spellings, and decides where its images go."""

from typing import Any

from vlgraft.data.formats.columns import plain_keys, plain_name
from vlgraft.data.formats.values import as_json, as_list, as_text, unpacked
from vlgraft.data.records import IMAGE_PLACEHOLDER, Role, Turn, UnusableRow

CALLERS = ("function_call", "tool_call")  # These have the call in place of the text.
ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", *CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
SPEAKER_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text")
TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image", "image_url", "input_image")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = set(map(plain_name, value))
    return not keys.isdisjoint(SPEAKER_KEYS) and not keys.isdisjoint(CONTENT_KEYS)


def read_messages(messages: Any) -> tuple[list[Turn], list[Any]]:
    """The turns, and what each image part holds: None if it only marks a place."""
    turns: list[Turn] = []
    images: list[Any] = []
    for message in as_list(unpacked(messages)):
        # Nearly every message is this plain, and there are millions.
        if type(message) is dict and len(message) == 2:
            speaker = message.get("from") or message.get("role")
            content = message.get("value") or message.get("content")
            if type(content) is str and speaker in ("human", "gpt", "user", "assistant"):
                turns.append(text_turn(ROLES[speaker], content))
                continue
        fields = plain_keys(message)
        if "assistant" in fields:  # A pair, as The Cauldron has them.
            question = fields.get("user", fields.get("human"))
            if question is None:
                raise UnusableRow("an answer has no question")
            turns += [text_turn("user", question), text_turn("assistant", fields["assistant"])]
        else:
            turns.append(_turn(fields, images))
    return turns, images


def text_turn(role: Role, value: Any) -> Turn:
    text = as_text(value)
    if role == "assistant" and (not text or text.isspace()):
        raise UnusableRow("an answer is empty")
    return Turn(role, (text,), role == "assistant")


def asking(prompt: str, num_images: int) -> Turn:
    """A question at inference. With no images, any `<image>` in it is text."""
    turns = [text_turn("user", prompt)]
    if num_images:
        place_images(turns, num_images)
    return turns[0]


def place_images(turns: list[Turn], num_images: int) -> None:
    """Decides which `<image>` stands for an image. Only those in questions ever do."""
    questions = {index: turn.parts[0] for index, turn in enumerate(turns) if turn.role == "user"}
    marked = {index: text for index, text in questions.items() if IMAGE_PLACEHOLDER in text}
    num_placeholders = sum(text.count(IMAGE_PLACEHOLDER) for text in marked.values())
    if num_images == 0:
        # Inside a sentence it is a word. At either end of a line it marks an image that was lost.
        lines = [line.strip() for text in marked.values() for line in text.split("\n")]
        if any(
            each.startswith(IMAGE_PLACEHOLDER) or each.endswith(IMAGE_PLACEHOLDER) for each in lines
        ):
            raise UnusableRow(f"it has an {IMAGE_PLACEHOLDER} placeholder but no image")
    elif num_placeholders == 0:
        index, text = next(iter(questions.items()))
        turns[index] = Turn("user", ("",) * num_images + (text,))
    elif num_placeholders == num_images:
        for index, text in marked.items():
            turns[index] = Turn("user", tuple(text.split(IMAGE_PLACEHOLDER)))
    else:
        raise UnusableRow(
            f"it has {num_placeholders} {IMAGE_PLACEHOLDER} placeholder(s) "
            f"but {num_images} image(s)"
        )


def _turn(fields: dict[str, Any], images: list[Any]) -> Turn:
    speaker, content = _first(fields, SPEAKER_KEYS), _first(fields, CONTENT_KEYS)
    role = ROLES.get(plain_name(str(speaker)))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if speaker is None or (content is None and not calls):
        raise UnusableRow('a turn lacks "from" or "value", or else "role" or "content"')
    if role is None:
        raise UnusableRow(f"the speaker {speaker!r} is not one of {', '.join(ROLES)}")
    if plain_name(speaker) in CALLERS:
        calls, content = content, None

    extras: dict[str, Any] = {}
    if role == "tool":
        extras = {key: fields[key] for key in ("tool_call_id", "name") if key in fields}
        if isinstance(content, dict) or (isinstance(content, list) and not _are_parts(content)):
            content = as_json(content)
    if calls:
        extras["tool_calls"] = [_call(call) for call in as_list(unpacked(calls))]
    if reasoning := _first(fields, ("reasoning_content", "reasoning", "thinking")):
        extras |= dict.fromkeys(("reasoning_content", "thinking"), as_text(reasoning))

    parts = _parts("" if content is None else content, images)
    if own_images := fields.get("images") or fields.get("image"):  # As Ollama has them.
        images[len(images) - len(parts) + 1 : len(images) - len(parts) + 1] = as_list(own_images)
        parts = ("",) * len(as_list(own_images)) + parts
    if 0 < (text := "".join(parts)).count(IMAGE_PLACEHOLDER) == len(parts) - 1:
        parts = tuple(text.split(IMAGE_PLACEHOLDER))  # The text marks the same images again.
    if len(parts) > 1 and role != "user":
        raise UnusableRow(f"a turn of the {role} has an image, and only the user's can")
    is_answer = role == "assistant" and not any(
        as_text(fields.get(key, "")) in ("0", "0.0", "false") for key in ("weight", "train", "loss")
    )
    if is_answer and not calls:
        text_turn(role, parts[0])
    return Turn(role, parts, is_answer, as_json(extras) if extras else "")


def _parts(content: Any, images: list[Any]) -> tuple[str, ...]:
    if not _are_parts(content):
        return (as_text(content),)
    parts = [""]
    for part in map(plain_keys, content):
        kind = part.get("type") or next((key for key in (*IMAGE_PARTS, "text") if key in part), "")
        if kind in TEXT_PARTS:
            parts[-1] += as_text(part.get("text", ""))
        elif kind in IMAGE_PARTS:
            images.append(_first(part, ("image_url", "image", "url", "path", "source", "base64")))
            parts.append("")
        else:
            raise UnusableRow(f"it has a part of type {kind!r}, which is neither text nor an image")
    return tuple(parts)


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and ("type" in part or "text" in part or "image" in part)
        for part in content
    )


def _call(call: Any) -> dict[str, Any]:
    """In the form that chat templates take, where arguments are an object and not its JSON."""
    fields = plain_keys(call)
    function = plain_keys(fields.get("function", fields))
    if "name" not in function:
        raise UnusableRow("a tool call has no name")
    arguments = unpacked(_first(function, ("arguments", "parameters")) or {})
    named = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return named | ({"id": fields["id"]} if "id" in fields else {})


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)
