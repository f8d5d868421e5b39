"""Turns a dialogue into token ids and targets, in two steps with the tokenizer between them.

Each answer follows exactly the ids that inference would give the model at that turn. The targets
are the answer and its end-of-turn token, and nothing else.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import msgspec

from vlgraft.data.chat import ChatTemplate
from vlgraft.data.image_lines import with_image_lines
from vlgraft.data.literal import BREAK, LiteralTokenizer
from vlgraft.data.records import IMAGE_PLACEHOLDER, Compact, Dialogue, ImageFile, UnusableRow
from vlgraft.data.rows import ID_BYTES, Answer, Row

MOST_CHARACTERS_PER_TOKEN = 64  # On average. A prompt longer than this allows cannot fit.


class Exchange(Compact, frozen=True):
    turn: int
    continues: bool  # `context` follows the exchange before. Otherwise it is the whole prompt.
    context: str
    header: str
    answer: str
    num_images: int  # Shown so far.


class DialogueEncoder:
    def __init__(
        self, tokenizer: Any, literal: LiteralTokenizer, num_image_tokens: int, max_length: int
    ) -> None:
        self._literal, self._chat = literal, ChatTemplate(tokenizer)
        self._num_image_tokens, self._max_length = num_image_tokens, max_length
        self.end_id = tokenizer.convert_tokens_to_ids(self._chat.end_token)
        self._answer_end = array("i", [self.end_id]).tobytes()

    def render(self, dialogue: Dialogue) -> list[Exchange]:
        if dialogue.images and not self._num_image_tokens:
            raise UnusableRow("it has an image, and model.vision is null")
        turns, escape, end = dialogue.turns, self._literal.escape, self._chat.end_token
        messages = [
            (
                turn.role,
                with_image_lines(map(escape, turn.parts))
                if len(turn.parts) > 1
                else escape(turn.parts[0]),
                turn.extras and escape(turn.extras),
            )
            for turn in turns
        ]
        places = [index for index, turn in enumerate(turns) if turn.is_answer]
        shown = list(accumulate([len(turn.parts) - 1 for turn in turns]))
        texts = self._chat.exchanges(messages, places, dialogue.tools and escape(dialogue.tools))

        exchanges: list[Exchange] = []
        written = ""
        for index, (prompt, answer) in zip(places, texts, strict=True):
            continues = bool(written) and prompt.startswith(written)
            # Tokens never merge across a control token, so earlier turns need no second pass.
            context = end + prompt[len(written) :] if continues else prompt
            num_new = shown[index] - (exchanges[-1].num_images if continues else 0)
            if dialogue.images and context.count(IMAGE_PLACEHOLDER) != num_new:
                raise UnusableRow("the model's chat template drops or repeats an image")
            header = self._literal.header(context)
            exchanges.append(Exchange(index, continues, context, header, answer, shown[index]))
            written = prompt + answer + end
            if len(prompt) > MOST_CHARACTERS_PER_TOKEN * self._max_length:
                break
        return exchanges

    def assemble(
        self,
        dialogue: Dialogue,
        images: Sequence[ImageFile],
        exchanges: list[Exchange],
        ids: list[bytes | None],
        with_texts: bool,
    ) -> tuple[Row, bool]:
        """The row, and whether it is cut short: only ever in an answer, or between turns.

        `ids` has two entries for each exchange: its context, and its header with its answer.
        """
        finish = self._literal.finish
        sequences: list[bytes] = []
        lengths: list[int] = []
        answers: list[Answer] = []
        num_images, is_cut = 0, False
        for each, context_ids, answer_ids in zip(exchanges, ids[::2], ids[1::2], strict=True):
            prompt = finish(each.context, context_ids)
            if each.continues:
                prompt = sequences[-1] + prompt[ID_BYTES:]
            answer = finish(each.answer, answer_ids, each.header) + self._answer_end
            start = len(prompt) // ID_BYTES
            patches = each.num_images * (self._num_image_tokens - 1)
            room = self._max_length - start - patches
            is_cut = room * ID_BYTES < len(answer)
            if room > 0:
                if each.continues:
                    del sequences[-1], lengths[-1]
                sequences.append(prompt + answer[: room * ID_BYTES])
                stop, num_images = len(sequences[-1]) // ID_BYTES, each.num_images
                lengths.append(stop + patches)
                texts = _texts(dialogue, each) if with_texts else ()
                answers.append(Answer(len(sequences) - 1, start, stop, *texts))
            if is_cut:
                break
        if not answers:
            raise UnusableRow(
                f"its first question takes {start + patches} tokens, which leaves no room for an "
                f"answer within {self._max_length}"
            )
        is_cut = is_cut or any(turn.is_answer for turn in dialogue.turns[each.turn + 1 :])
        arrays, origin = [array("i", sequence) for sequence in sequences], dialogue.origin
        sizes, opening = (sum(lengths), max(lengths)), dialogue.turns[0]
        persona = opening.text if opening.role == "system" else ""
        record = msgspec.msgpack.encode(dialogue) if with_texts else b""
        row = Row(origin.index, arrays, answers, images[:num_images], *sizes, persona, record)
        return row, is_cut

    def without_padding(self, answer: str) -> str:
        """Less what the template writes around every answer."""
        return answer.removeprefix(self._chat.opening).removesuffix(self._chat.closing)


def _texts(dialogue: Dialogue, exchange: Exchange) -> tuple[str, str, tuple[str, ...]]:
    """For scoring: the question, the answer, and all the accepted ones if there are several."""
    turn, is_last = dialogue.turns[exchange.turn], exchange.turn == len(dialogue.turns) - 1
    reference = exchange.answer.replace(BREAK, "") if turn.extras else turn.text
    return dialogue.turns[exchange.turn - 1].text, reference, dialogue.references if is_last else ()
