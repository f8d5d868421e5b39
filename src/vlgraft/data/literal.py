"""Tokenizes a rendered chat so that users' text can never become a control token.

`escape` breaks up anything in a user's text that spells one. The tokenizer looks for control
tokens first and normalises afterwards, so a normaliser then mends the text for it.
"""

import json
import re
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from vlgraft.data.records import UnusableRow
from vlgraft.data.template import control_tokens

BREAK = "\ufdd0"  # A code point that Unicode sets aside for a program's internal use.


class LiteralTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        controls = control_tokens(tokenizer)
        self._control_ids = set(controls.values())
        self._control_pattern = re.compile("|".join(map(re.escape, controls)))
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()

    def escape(self, text: str) -> str:
        return self._control_pattern.sub(lambda match: match[0][0] + BREAK + match[0][1:], text)

    def encode(self, text: str) -> list[int]:
        if BREAK not in text:
            return self._backend.encode(text, add_special_tokens=False).ids
        encoding = self._mending_backend.encode(text, add_special_tokens=False)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._control_ids and BREAK in text[start:end]:
                spelling = text[start:end].replace(BREAK, "")
                raise UnusableRow(f"the tokenizer cannot write {spelling} as plain text")
        return encoding.ids

    @cached_property
    def _mending_backend(self) -> Tokenizer:
        spec = json.loads(self._backend.to_str())
        mend = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        steps = [mend, spec["normalizer"]] if spec["normalizer"] else [mend]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in spec["added_tokens"]:
            token["normalized"] &= not token["special"]
        return Tokenizer.from_str(json.dumps(spec))
