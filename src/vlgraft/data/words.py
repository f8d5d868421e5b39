"""Tokenizes many texts at once, by cutting them into words and looking each distinct word up.

That is about ten times as fast as the tokenizer, and gives the same ids as long as no token can
span a cut. The vocabulary shows where that holds.
"""

import json
import re
import string
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

EncodeAll = Callable[[Sequence[str]], list[bytes]]  # Texts to packed token ids.

MOST_WORDS = 500_000  # About 75 MB.
LONGEST_WORD = 64  # A longer one, such as a line of Chinese, will not come again.
PER_CHARACTER_NORMALISERS = {"Sequence", "NFC", "Prepend", "Replace"}
PUNCTUATION = ".,?!:;"
# UTF-8 never has these two bytes. One goes before each text, and one before each control token.
TEXT_MARK, CONTROL_MARK = b"\xff", b"\xfe"
PROBE = " It's  1234 567,\n\n  or 'll é \u0301x 中文 a\tb.c \t .\n (Мир) ▁ </ >  \r\n end?\n\nNo. "


def by_words(encode_all: EncodeAll, backend: Any, controls: Iterable[str]) -> EncodeAll:
    """A quicker `encode_all` or, if this tokenizer does not allow one, `encode_all` itself."""
    if not _is_local(backend):
        return encode_all
    quick = _WordTable(encode_all, _safe_cuts(backend), controls).encode_all
    probes = [PROBE, PROBE.strip(), "", *(f"{each}{PROBE}{each}x {each}" for each in controls)]
    return quick if quick(probes[:20]) == encode_all(probes[:20]) else encode_all


class _WordTable:
    def __init__(self, encode_all: EncodeAll, cuts: np.ndarray, controls: Iterable[str]) -> None:
        self._encode_slowly, self._cuts = encode_all, cuts.ravel()
        self._control = re.compile(b"|".join(re.escape(each.encode()) for each in controls))
        self._ids: dict[bytes, bytes] = {}
        (self._anchor,) = encode_all(["a"])

    def encode_all(self, texts: Sequence[str]) -> list[bytes]:
        if not texts:
            return []
        joined = TEXT_MARK + TEXT_MARK.join(map(str.encode, texts))
        for control in set(self._control.findall(joined)):
            joined = joined.replace(control, CONTROL_MARK + control)
        data = np.frombuffer(joined, np.uint8)
        pairs = data[:-1].astype(np.uint16) << 8 | data[1:]
        bounds = np.concatenate([[0], np.flatnonzero(self._cuts[pairs]) + 1, [len(data)]])
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(joined)]
        words = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)

        distinct = words.dictionary_encode()
        ids = self._look_up(distinct.dictionary.to_pylist())
        # Taking each word's ids in turn lays those of all the texts end to end.
        _, offsets, packed = pa.array(ids, pa.large_binary()).take(distinct.indices).buffers()
        first_words = np.append(np.flatnonzero(data[bounds[:-1]] == ord(TEXT_MARK)), len(words))
        ends, whole = np.frombuffer(offsets, np.int64)[first_words].tolist(), packed.to_pybytes()
        return [whole[start:end] for start, end in pairwise(ends)]

    def _look_up(self, words: list[bytes]) -> list[bytes]:
        found = list(map(self._ids.get, words))
        if len(self._ids) > MOST_WORDS:  # The first to come are mostly the common ones.
            for _ in range(len(self._ids) // 2):
                self._ids.popitem()
        missing = [index for index, ids in enumerate(found) if ids is None]
        # The start of a text may get a space of its own, so other words are encoded after an "a".
        marked = [words[index].replace(CONTROL_MARK, b"") for index in missing]
        texts = [(x[1:] if x.startswith(TEXT_MARK) else b"a" + x).decode() for x in marked]
        for index, ids in zip(missing, self._encode_slowly(texts), strict=True):
            word = words[index]
            found[index] = ids = ids if word.startswith(TEXT_MARK) else ids[len(self._anchor) :]
            if len(word) <= LONGEST_WORD:
                self._ids[word] = ids
        return found  # type: ignore[return-value]


def _is_local(backend: Any) -> bool:
    """Whether a word's ids can depend on nothing but the word."""
    normaliser = json.loads(backend.normalizer.__getstate__()) if backend.normalizer else {}
    steps = normaliser.get("normalizers", [normaliser] if normaliser else [])
    added = backend.get_added_tokens_decoder().values()
    # Two control tokens could overlap if one's first character came again, in it or in another.
    controls = [token.content for token in added if token.special]
    openers, inner = {each[0] for each in controls}, {x for each in controls for x in each[1:]}
    return (
        type(backend.model).__name__ == "BPE"
        and not backend.model.dropout
        and all(step["type"] in PER_CHARACTER_NORMALISERS for step in steps)
        and all(step.get("pattern", {"String": " "}) == {"String": " "} for step in steps)
        and not any(token.lstrip or token.rstrip or token.single_word for token in added)
        and openers.isdisjoint(inner)
    )


def _safe_cuts(backend: Any) -> np.ndarray:
    """[byte, next byte]: true before a space that follows a word, and before its punctuation."""
    cuts = np.zeros((256, 256), bool)
    cuts[ord("!") : ord("~") + 1, ord(" ")] = True
    cuts[np.ix_([*string.ascii_letters.encode()], [*PUNCTUATION.encode()])] = True
    # The last bytes of other characters, less those that could end a Unicode space or a "▁".
    spaces = [
        x.encode()[-1] for x in map(chr, range(0x80, 0x3001)) if x.isspace() or x in "▁\u180e"
    ]
    cuts[[byte for byte in range(0x80, 0xC0) if byte not in spaces], ord(" ")] = True

    # Plain, byte-level and SentencePiece tokens each have their own spelling of a space.
    may_span = re.compile(f"[^ Ġ▁][ Ġ▁]|[A-Za-z][{PUNCTUATION}]").search
    for token, token_id in backend.get_vocab().items():
        if may_span(token):
            text = backend.decode([token_id], skip_special_tokens=False)
            for first, second in pairwise(text.encode()):
                cuts[first, second] = False
            if "\ufffd " in text:  # The end of some character's bytes, which could be any.
                cuts[0x80:, ord(" ")] = False
    cuts[:, [ord(TEXT_MARK), ord(CONTROL_MARK)]] = True
    return cuts
