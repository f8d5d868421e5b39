"""A conversation with an exported model, tokenized exactly as its training data was."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image
from transformers import TextIteratorStreamer

from vlgraft import paths
from vlgraft.config.pretrained import context_length
from vlgraft.data.encode import RowEncoder
from vlgraft.data.formats.messages import asking
from vlgraft.data.images import as_shown, load_image
from vlgraft.data.records import ImageFile, Turn, UnusableRow
from vlgraft.data.rows import IMAGE, prompt_ids
from vlgraft.errors import UserError, first_line
from vlgraft.model.device import local_device
from vlgraft.model.onednn import use_onednn
from vlgraft.model.portable import PromptedModel, is_llava
from vlgraft.model.stock import load_export

Picture = str | PathLike[str] | BinaryIO | Image.Image


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0  # 0 is greedy, as `evaluate` scores it.
    top_p: float = 1
    top_k: int = 0  # 0 keeps every token.
    repetition_penalty: float = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        is_sampled = (self.top_p, self.top_k, self.seed) != (1, 0, None)
        problems = {
            "max_new_tokens should be at least 1": self.max_new_tokens < 1,
            "temperature and top_k cannot be negative": not self.temperature >= 0 <= self.top_k,
            "top_p should be above 0, and at most 1": not 0 < self.top_p <= 1,
            "repetition_penalty should be above 0": not self.repetition_penalty > 0,
            "top_p, top_k and seed need a temperature above 0": is_sampled and not self.temperature,
        }
        for reason in filter(problems.__getitem__, problems):
            raise UserError(f"{reason}.")


GREEDY = Sampling()


class Chat:
    """Remembers the conversation until `reset`. A turn that fails or is left early is forgotten."""

    def __init__(
        self,
        folder: str | PathLike[str] = paths.EXPORT,
        system: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        model, processor, soft_prompts = load_export(
            Path(folder), local_device(), trust_remote_code
        )
        use_onednn(model)
        self._model: Any = PromptedModel(model, soft_prompts) if soft_prompts else model
        self._image_processor = processor.image_processor if is_llava(model.config) else None
        self._tokenizer = processor.tokenizer if self._image_processor else processor
        self._num_image_tokens = getattr(model.config, "image_seq_length", 0)
        self._context = context_length(model.config.get_text_config(), 2**31)
        self._context -= soft_prompts.vectors.shape[1] if soft_prompts else 0
        self._encoder = RowEncoder(self._tokenizer, self._num_image_tokens, self._context)
        self._opening = [Turn("system", (system,))] if system else []
        self.reset()

    def reset(self) -> None:
        self._turns: list[Turn] = self._opening
        self._pixels: list[np.ndarray] = []

    def ask(self, prompt: str, images: Sequence[Picture] = (), sampling: Sampling = GREEDY) -> str:
        """Images come before the prompt, unless it has an `<image>` for each."""
        return "".join(self.stream(prompt, images, sampling))

    def stream(
        self, prompt: str, images: Sequence[Picture] = (), sampling: Sampling = GREEDY
    ) -> Iterator[str]:
        """The answer in pieces, as it is written."""
        pixels = self._pixels + self._preprocessed(images)
        try:
            turns = [*self._turns, asking(prompt, len(pixels) - len(self._pixels))]
            inputs = self._inputs(turns, pixels)
        except UnusableRow as error:
            raise UserError(f"Cannot ask that: {error}.") from None
        written = answer = ""
        for piece in self._generate(inputs, sampling):
            written += piece
            if new := written.strip()[len(answer) :]:
                answer += new
                yield new
        self._turns, self._pixels = [*turns, Turn("assistant", (answer,))], pixels

    def _preprocessed(self, images: Sequence[Picture]) -> list[np.ndarray]:
        if isinstance(images, str):
            raise TypeError("images should be a list, even of one.")
        pixels = []
        for each in images:
            if not self._image_processor:
                raise UserError("This is a text model, so it takes no image.")
            try:
                image = as_shown(each) if isinstance(each, Image.Image) else load_image(each)
            except (OSError, ValueError) as error:
                raise UserError(f"{each} cannot be read: {first_line(error)}") from None
            pixels.append(self._image_processor(image)["pixel_values"][0])
        return pixels

    def _inputs(self, turns: list[Turn], pixels: list[np.ndarray]) -> dict[str, torch.Tensor]:
        row = self._encoder.answer_row(turns, [ImageFile("", "")] * len(pixels))
        ids = prompt_ids(row, self._num_image_tokens)
        inputs = {"input_ids": ids[None], "attention_mask": np.ones_like(ids)[None]}
        if pixels:
            ids[ids == IMAGE] = self._model.config.image_token_id
            inputs["pixel_values"] = np.stack(pixels)
        return {
            name: torch.from_numpy(each).to(self._model.device) for name, each in inputs.items()
        }

    def _generate(self, inputs: dict[str, torch.Tensor], sampling: Sampling) -> Iterator[str]:
        room = self._context - inputs["input_ids"].shape[1]
        options: dict[str, Any] = {"max_new_tokens": min(sampling.max_new_tokens, room)}
        options["repetition_penalty"] = float(sampling.repetition_penalty)
        if sampling.temperature:
            options |= {"do_sample": True, "temperature": float(sampling.temperature)}
            options |= {"top_p": sampling.top_p, "top_k": sampling.top_k}
        if sampling.seed is not None:
            torch.manual_seed(sampling.seed)
        pieces = TextIteratorStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
        is_left = threading.Event()

        def should_stop(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return ids.new_full((1,), is_left.is_set(), dtype=torch.bool)

        def work() -> None:
            try:
                stops = [should_stop]
                self._model.generate(**inputs, **options, streamer=pieces, stopping_criteria=stops)
            finally:
                pieces.end()  # After an error too, or the reader would wait for ever.

        with ThreadPoolExecutor(1) as writer:
            done = writer.submit(work)
            try:
                yield from pieces
            finally:
                is_left.set()
            done.result()
