"""Cuts documents and token shards into passages. Windows join them up again."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from vlgraft.data.records import Origin, Passage, TokenPassage
from vlgraft.errors import UserError, first_line

CHARACTERS = 8192
TOKENS = 2048
# No token spans the gap between a letter or digit and a space. Text with no spaces is cut after
# a line, where it may split a token in two.
LAST_GAP = re.compile(r".*[^\W_](?= )|.*\n(?=\S)", re.DOTALL)


def text_passages(blocks: Iterable[str], origin: Origin) -> Iterator[Passage]:
    """`blocks` are the document's text, cut anywhere."""
    text, number = "", 0
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > 2 * CHARACTERS:
            gap = LAST_GAP.match(text, start + CHARACTERS // 2, start + CHARACTERS)
            end = gap.end() if gap else start + CHARACTERS
            yield Passage(origin, number, text[start:end], is_last=False)
            start, number = end, number + 1
        text = text[start:]
    yield Passage(origin, number, text, is_last=True)


def token_passages(path: Path, origin: Origin) -> Iterator[TokenPassage]:
    try:
        tokens = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{origin.file} is not an array of tokens: {first_line(error)}") from None
    if not isinstance(tokens, np.ndarray) or tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise UserError(f"{origin.file} should hold one flat array of integers.")
    if len(tokens) < 2:
        raise UserError(f"{origin.file} has fewer than two tokens.")
    for number, start in enumerate(range(0, len(tokens), TOKENS)):
        digest = xxhash.xxh3_128_hexdigest(tokens[start : start + TOKENS].astype(np.int64).data)
        yield TokenPassage(origin, number, str(path), digest)


def read_tokens(passage: TokenPassage) -> np.ndarray:
    start = passage.number * TOKENS
    return np.load(passage.path, mmap_mode="r")[start : start + TOKENS]
