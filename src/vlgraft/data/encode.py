"""Turns a chunk of records into token ids: render each, tokenize all at once, assemble each."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from vlgraft.config.data import DataSettings
from vlgraft.config.pretrained import BaseModels, context_length
from vlgraft.data.dialogues import DialogueEncoder
from vlgraft.data.literal import LiteralTokenizer
from vlgraft.data.passages import read_tokens
from vlgraft.data.records import (
    IMAGE_PLACEHOLDER,
    Compact,
    Dialogue,
    ImageFile,
    Origin,
    Passage,
    Record,
    Rejection,
    TokenPassage,
    Turn,
    UnusableRow,
)
from vlgraft.data.rows import IMAGE, Row
from vlgraft.data.template import adapt_tokenizer, load_stock_tokenizer, opening_ids
from vlgraft.errors import UserError


class Encoded(Compact, frozen=True):
    origin: Origin
    result: Row | bytes | str  # A dialogue's row, a passage's ids, or why it is rejected.
    is_truncated: bool = False
    passage: int = 0


class RowEncoder:
    def __init__(
        self,
        tokenizer: Any,
        num_image_tokens: int,  # 0 for a text model.
        max_length: int,
        document_start: Sequence[int] = (),
    ) -> None:
        self._tokenizer, self.max_length = tokenizer, max_length
        self.num_image_tokens = num_image_tokens
        self._literal = LiteralTokenizer(tokenizer, with_images=bool(num_image_tokens))
        self.dialogues = DialogueEncoder(tokenizer, self._literal, num_image_tokens, max_length)
        self._vocabulary_size = len(tokenizer)
        self.end_ids = {self.dialogues.end_id, tokenizer.eos_token_id}
        self._document_start = array("i", document_start).tobytes()
        self._document_end = array("i", [tokenizer.eos_token_id]).tobytes()

    @classmethod
    def for_models(cls, models: BaseModels, settings: DataSettings) -> "RowEncoder":
        """Loads configs and the tokenizer, but no weights."""
        if models.vision:
            models.vision_layer()  # A bad one should fail here, before any weights load.
        max_length = context_length(models.language_config(), settings.max_length)
        max_length -= models.design.num_prompt_tokens
        if settings.overlap >= max_length:
            raise UserError(f"data.overlap should be less than the context of {max_length} tokens.")
        stock = load_stock_tokenizer(models.tokenizer)
        document_start = opening_ids(stock)
        tokenizer = adapt_tokenizer(stock, with_images=models.vision is not None)
        return cls(tokenizer, models.num_image_tokens(), max_length, document_start)

    def encode_all(
        self, records: Iterable[tuple[Record, Sequence[ImageFile]]], with_texts: bool = True
    ) -> list[Encoded]:
        texts: list[str] = []
        plans = []
        for record, images in records:
            start, exchanges = len(texts), []
            if isinstance(record, Passage):
                texts.append("".join(self._passage_text(record)))
            elif isinstance(record, Dialogue):
                try:
                    exchanges = self.dialogues.render(record)
                except UnusableRow as error:
                    record = Rejection(record.origin, str(error))
                for each in exchanges:
                    texts += (each.context, each.header + each.answer)
            plans.append((record, images, exchanges, start))

        ids, results = self._literal.encode_all(texts), []
        for record, images, exchanges, start in plans:
            try:
                if isinstance(record, Rejection):
                    results.append(Encoded(record.origin, record.reason))
                elif isinstance(record, Dialogue):
                    own = ids[start : start + 2 * len(exchanges)]
                    row = self.dialogues.assemble(record, images, exchanges, own, with_texts)
                    results.append(Encoded(record.origin, *row))
                else:
                    tokens = self._passage_ids(record, ids[start : start + 1])
                    results.append(Encoded(record.origin, tokens, passage=record.number))
            except UnusableRow as error:
                results.append(Encoded(record.origin, str(error)))
        return results

    def answer_row(
        self, turns: Sequence[Turn], images: Sequence[ImageFile], answer: str = "", tools: str = ""
    ) -> Row:
        """A row whose only targets are `answer`, after those turns. Raises `UnusableRow`."""
        said = (*(replace(x, is_answer=False) for x in turns), Turn("assistant", (answer,), True))
        dialogue = Dialogue(Origin(0, "", 0), said, tuple(image.path for image in images), tools)
        result = self.encode_all([(dialogue, images)], with_texts=False)[0].result
        if not isinstance(result, Row):
            raise UnusableRow(result)
        return result

    def decode(self, ids: Sequence[int]) -> str:
        image_id = self._tokenizer.convert_tokens_to_ids(IMAGE_PLACEHOLDER)
        ids = [image_id if token == IMAGE else token for token in ids]
        return self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def _passage_text(self, passage: Passage) -> tuple[str, str]:
        """After a stand-in for the passage before: some tokenizers open a text with a space."""
        before = "" if passage.number == 0 else "a" if passage.text.startswith(" ") else "\n"
        return before, self._literal.escape(passage.text)

    def _passage_ids(self, passage: Passage | TokenPassage, ids: list[bytes | None]) -> bytes:
        if isinstance(passage, Passage):
            before, text = self._passage_text(passage)
            start = self._document_start if passage.number == 0 else b""
            end = self._document_end if passage.is_last else b""
            return start + self._literal.finish(text, ids[0], before) + end
        tokens = read_tokens(passage)
        if tokens.min() < 0 or tokens.max() >= self._vocabulary_size:
            raise UserError(
                f"{passage.origin.file} has ids from {tokens.min()} to {tokens.max()}, but the "
                f"vocabulary has {self._vocabulary_size}. Was it made with another tokenizer?"
            )
        return tokens.astype(np.int32).tobytes()
