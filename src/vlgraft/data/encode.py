"""Turns a record into token ids and targets.

Each answer follows exactly the ids that inference would give the model at that turn. The targets
are the answer and its end-of-turn token, and nothing else.
"""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from vlgraft.data.literal import LiteralTokenizer
from vlgraft.data.records import IMAGE_PLACEHOLDER, ImageFile, Record, UnusableRow
from vlgraft.data.rows import IMAGE, Answer, Row
from vlgraft.data.template import AnswerFormat, render


class RowEncoder:
    def __init__(self, tokenizer: Any, num_image_tokens: int, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._literal = LiteralTokenizer(tokenizer)
        self._format = AnswerFormat.of(tokenizer)
        self._end_id = tokenizer.convert_tokens_to_ids(self._format.end_token)
        self._image_id = tokenizer.convert_tokens_to_ids(IMAGE_PLACEHOLDER)
        self._num_image_tokens = num_image_tokens
        self._max_length = max_length

    def encode(self, record: Record, images: Sequence[ImageFile]) -> tuple[Row, bool]:
        """Returns the row and whether it was truncated. A cut only ever falls in an answer."""
        if not self._format.keeps_system and any(turn.role == "system" for turn in record.turns):
            raise UnusableRow("the model's chat template has no place for a system turn")
        messages = [
            (turn.role, IMAGE_PLACEHOLDER.join(map(self._literal.escape, turn.parts)))
            for turn in record.turns
        ]
        sequences: list[list[int]] = []
        answers: list[Answer] = []
        written = ""  # The text of the last sequence.
        truncated = False
        for index, turn in enumerate(record.turns):
            if turn.role != "assistant":
                continue
            prompt, answer = self._prompt(messages[:index]), self._answer(messages[index][1])
            continues = bool(written) and prompt.startswith(written)
            if continues:
                # Tokens never merge across a control token, so earlier turns need no second pass.
                context = self._format.end_token + prompt[len(written) :]
                prompt_ids, answer_ids = self._tokenize(context, answer)
                prompt_ids = sequences[-1] + prompt_ids[1:]
            else:
                prompt_ids, answer_ids = self._tokenize(prompt, answer)
            if prompt_ids.count(IMAGE) != sum(len(t.parts) - 1 for t in record.turns[:index]):
                raise UnusableRow("the model's chat template drops or repeats an image")

            room = self._max_length - self._length(prompt_ids)
            truncated = room < len(answer_ids)
            if room > 0:
                if continues:
                    sequences.pop()
                sequences.append(prompt_ids + answer_ids[:room])
                span = (len(sequences) - 1, len(prompt_ids), len(sequences[-1]))
                answers.append(Answer(*span, record.turns[index - 1].text, turn.text))
                written = prompt + answer + self._format.end_token
            if truncated:
                break

        if not answers:
            raise UnusableRow(
                f"its first question takes {self._length(prompt_ids)} tokens, which leaves no "
                f"room for an answer within {self._max_length}"
            )
        num_images = max(sequence.count(IMAGE) for sequence in sequences)
        lengths = [self._length(sequence) for sequence in sequences]
        row = Row(record.row, sequences, answers, images[:num_images], sum(lengths), max(lengths))
        return row, truncated

    def _prompt(self, messages: list[Any]) -> str:
        try:
            return render(self._tokenizer, messages, as_prompt=True)
        except TemplateError as error:
            raise UnusableRow(f"the model's chat template refuses it: {error}") from None

    def _answer(self, text: str) -> str:
        text = text.strip() if self._format.trims else text
        return self._format.opening + text + self._format.closing

    def _tokenize(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        prompt_ids, joined = self._literal.encode(prompt), self._literal.encode(prompt + answer)
        if joined[: len(prompt_ids)] == prompt_ids:
            answer_ids = joined[len(prompt_ids) :]
        else:  # One token spans the seam. Inference cannot produce it, so training must not.
            answer_ids = self._literal.encode(answer)
        prompt_ids = [IMAGE if token == self._image_id else token for token in prompt_ids]
        return prompt_ids, [*answer_ids, self._end_id]

    def _length(self, ids: list[int]) -> int:
        return len(ids) + ids.count(IMAGE) * (self._num_image_tokens - 1)
