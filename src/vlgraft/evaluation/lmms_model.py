"""The model as lmms-eval calls it.

Its own Llava class takes one row at a time, stops only at the tokenizer's end of sequence, and
turns an error into an empty answer.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from lmms_eval.api.model import lmms
from PIL import Image

from vlgraft.data.formats.messages import asking
from vlgraft.data.images import load_image, pixel_digest
from vlgraft.data.records import IMAGE_PLACEHOLDER, ImageFile, UnusableRow
from vlgraft.data.rows import Row
from vlgraft.errors import UserError
from vlgraft.evaluation.responder import Responder

REQUESTS_AT_A_TIME = 1024  # Their images wait on disk.
FEW_SHOT_DELIMITER = "\n\n"  # What a task stops at if it names nothing. No chat model should.


class LmmsModel(lmms):
    def __init__(self, responder: Responder, usual_limit: int) -> None:
        super().__init__()
        self._responder, self._usual_limit = responder, usual_limit

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Always greedy."""
        texts = []
        for start in range(0, len(requests), REQUESTS_AT_A_TIME):
            batch = requests[start : start + REQUESTS_AT_A_TIME]
            options = [request.args[1] for request in batch]
            limits = [each.get("max_new_tokens", self._usual_limit) for each in options]
            with tempfile.TemporaryDirectory() as scratch:
                rows = [self._row(request, Path(scratch)) for request in batch]
                replies = self._responder.reply(rows, limits, f"Answering {batch[0].task_name}")
            for reply, own in zip(replies, options, strict=True):
                texts.append(_cut(reply.text or "", own.get("until") or []))
        return texts

    def loglikelihood(self, requests: Sequence[Any]) -> NoReturn:
        # lmms-eval 0.7.3 turns any model's likelihoods into text, and then fails to read them.
        raise UserError(
            f"evaluate.benchmarks: {requests[0].task_name} does not ask for one generated answer "
            "to each question, and only such tasks are supported."
        )

    generate_until_multi_round = loglikelihood

    def _row(self, request: Any, scratch: Path) -> Row:
        prompt, _, visuals_of, number, task, split = request.args
        visuals = visuals_of(self.task_dict[task][split][number])
        images = [_saved(visual, scratch) for visual in visuals or ()]
        if images and prompt.count(IMAGE_PLACEHOLDER) != len(images):
            prompt = prompt.replace(IMAGE_PLACEHOLDER, "")
        try:
            return self._responder.row_encoder.answer_row([asking(prompt, len(images))], images)
        except UnusableRow as error:
            raise UserError(f"evaluate.benchmarks: {task}, row {number}: {error}.") from None


def _cut(text: str, ends: str | list[str]) -> str:
    for end in [ends] if isinstance(ends, str) else ends:
        text = text if end in ("", FEW_SHOT_DELIMITER) else text.partition(end)[0]
    return text


def _saved(visual: Any, folder: Path) -> ImageFile:
    if isinstance(visual, Image.Image):
        visual.save(folder / "new.tiff")  # TIFF holds every mode, and is not compressed.
        visual = folder / "new.tiff"
    image = load_image(visual)
    if not (path := folder / f"{(digest := pixel_digest(image))}.bmp").exists():
        image.save(path)
    return ImageFile(str(path), digest)
