"""ConvAI2's text files, where each dialogue numbers its lines from 1."""

import re
from collections.abc import Iterable, Iterator

from vlgraft.data.readers.raw import RawRow
from vlgraft.errors import UserError

OPENING = re.compile(
    r"1 (?:(?:your|partner's) persona: |[^\t\n]+\t.+\n[12] [^\t\n]+\t)", re.IGNORECASE
)
LINE = re.compile(r"(\d+) (?:((?:your|partner's) persona: .*)|([^\t]*)\t([^\t]*).*)", re.IGNORECASE)


def read_personas(lines: Iterable[str], name: str) -> Iterator[RawRow]:
    """The persona's lines become the system prompt. Candidate answers are left out."""
    persona: list[str] = []
    pairs: list[dict[str, str]] = []

    def dialogue() -> RawRow:
        size = sum(len(text) for pair in pairs for text in pair.values())
        return RawRow({"system": "\n".join(persona), "dialogue": pairs}, size, "ConvAI2 text")

    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        if not (match := LINE.fullmatch(line.rstrip("\n"))):
            raise UserError(
                f"{name}, line {number} is not a numbered persona line, "
                "nor a numbered question and answer with a tab between them."
            )
        if match[1] == "1" and (persona or pairs):
            yield dialogue()
            persona, pairs = [], []
        if match[2]:
            persona.append(match[2].strip())
        else:
            pairs.append({"user": match[3].strip(), "assistant": match[4].strip()})
    yield dialogue()
