"""Tokenizes rendered chats so that users' text can never become a control token.

`escape` breaks up anything in a user's text that spells one. The tokenizer looks for control
tokens first and normalises afterwards, so a normaliser then mends the text for it.
"""

import json
import re
from array import array
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import Tokenizer

from vlgraft.data.chat import control_tokens
from vlgraft.data.records import IMAGE_PLACEHOLDER, UnusableRow
from vlgraft.data.rows import IMAGE
from vlgraft.data.words import by_words

BREAK = "\ufdd0"  # A code point that Unicode sets aside for a program's internal use.


class LiteralTokenizer:
    """Ids come as packed 32-bit integers, which join and compare far quicker than lists."""

    def __init__(self, tokenizer: Any, with_images: bool) -> None:
        controls = control_tokens(tokenizer)
        self._control_ids = set(controls.values())
        self._image_id = controls[IMAGE_PLACEHOLDER] if with_images else None
        spellings = "|".join(map(re.escape, controls))
        self._control = re.compile(spellings)
        self._last_control = re.compile(f".*(?={spellings})", re.DOTALL)
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._encode_quickly = by_words(self._encode_slowly, self._backend, controls)
        self._encode_header = lru_cache(maxsize=16)(self._encode)

    def escape(self, text: str) -> str:
        return self._control.sub(_broken, text)

    def encode_all(self, texts: Sequence[str]) -> list[bytes | None]:
        """None for a text with something escaped in it. `finish` deals with those."""
        ids = self._encode_quickly(["" if BREAK in text else text for text in texts])
        return [None if BREAK in text else each for text, each in zip(texts, ids, strict=True)]

    def header(self, prompt: str) -> str:
        """The end of a prompt that can merge with what follows: nothing crosses a control token."""
        match = self._last_control.match(prompt)
        return prompt[match.end() :] if match else prompt

    def finish(self, text: str, ids: bytes | None, header: str = "") -> bytes:
        """The ids of `text`, given what `encode_all` made of `header + text`."""
        ids = self._encode(header + text) if ids is None else ids
        if not header:
            return ids
        own = self._encode_header(header)
        # If one token spans the seam, inference cannot produce it, so training must not.
        return ids[len(own) :] if ids.startswith(own) else self._encode(text)

    def _encode(self, text: str) -> bytes:
        if BREAK not in text:
            return self._encode_slowly([text])[0]
        encoding = self._mending_backend.encode(text, add_special_tokens=False)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._control_ids and BREAK in text[start:end]:
                spelling = text[start:end].replace(BREAK, "")
                raise UnusableRow(f"the tokenizer cannot write {spelling} as plain text")
        return self._packed(encoding.ids)

    def _encode_slowly(self, texts: Sequence[str]) -> list[bytes]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [self._packed(encoding.ids) for encoding in encodings]

    def _packed(self, ids: list[int]) -> bytes:
        if self._image_id is not None and self._image_id in ids:
            ids = [IMAGE if token == self._image_id else token for token in ids]
        return array("i", ids).tobytes()

    @cached_property
    def _mending_backend(self) -> Tokenizer:
        spec = json.loads(self._backend.to_str())
        mend = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        steps = [mend, spec["normalizer"]] if spec["normalizer"] else [mend]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in spec["added_tokens"]:
            token["normalized"] &= not token["special"]
        return Tokenizer.from_str(json.dumps(spec))


def _broken(match: re.Match[str]) -> str:
    return match[0][0] + BREAK + match[0][1:]
