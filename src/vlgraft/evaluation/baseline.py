"""Another model's answers to the same questions, by stock transformers and its own template."""

import json
import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from vlgraft.config.pretrained import Pretrained
from vlgraft.console import progress
from vlgraft.data.chat import control_tokens
from vlgraft.data.exchanges import common_prefix
from vlgraft.data.images import load_image
from vlgraft.errors import UserError
from vlgraft.evaluation.questions import Question
from vlgraft.evaluation.results import Response
from vlgraft.model.device import DTYPES, local_device, resolve_precision
from vlgraft.model.weights import load_frozen

BATCH_SIZES = {"cpu": 4, "cuda": 16}  # Modest, as some processors make 17 tiles of an image.
KEPT_FOR_GENERATION = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
ZERO_WIDTH_SPACE = "\u200b"


class BaselineModel:
    def __init__(self, pretrained: Pretrained, options: dict[str, Any], with_images: bool) -> None:
        self._with_images = with_images
        if with_images:
            kind = transformers.AutoModelForImageTextToText
            self._processor = pretrained.load(transformers.AutoProcessor, backend="pil", **options)
        else:
            kind = transformers.AutoModelForCausalLM
            self._processor = pretrained.load(transformers.AutoTokenizer, **options)
        tokenizer = getattr(self._processor, "tokenizer", self._processor)
        parts = self._processor, tokenizer, getattr(self._processor, "image_processor", None)
        if unknown := [key for key in options if not any(hasattr(each, key) for each in parts)]:
            raise UserError(f"evaluate.baseline.processor: it has no option {unknown[0]}.")
        if not self._processor.chat_template:
            raise UserError(f"evaluate.baseline.model: {pretrained.source} has no chat template.")
        dtype = DTYPES[resolve_precision("auto")]
        self._model = load_frozen(pretrained, kind, dtype=dtype).to(local_device())
        tokenizer.padding_side = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        # Greedy, like our own model: its sampling settings and penalties are left behind.
        own = self._model.generation_config
        tokens = {name: getattr(own, name) for name in KEPT_FOR_GENERATION}
        config = transformers.GenerationConfig(**tokens, pad_token_id=tokenizer.pad_token_id)
        self._model.generation_config = config
        self._controls = controls = control_tokens(tokenizer)
        self._control = re.compile("|".join(map(re.escape, controls)))

    @torch.no_grad()
    def respond(self, questions: Sequence[Question], limit: int, label: str) -> list[Response]:
        """With no loss, which would not compare across tokenizers and templates."""
        responses = [Response() for _ in questions]
        asked = [index for index, each in enumerate(questions) if each.turns and limit]
        # A batch is padded to its longest prompt, and shares one list of tools.
        asked.sort(key=lambda index: questions[index].row.answers[0].start)
        size = 1 if any(x.tools for x in questions) else BATCH_SIZES[self._model.device.type]
        with progress(None, label, "rows", len(asked)) as bar:
            for start in range(0, len(asked), size):
                batch = asked[start : start + size]
                texts = self._answers([questions[index] for index in batch], limit)
                for index, text in zip(batch, texts, strict=True):
                    responses[index] = Response(None, text, self._option_losses(questions[index]))
                bar.update(len(batch))
        return responses

    def _answers(self, questions: list[Question], limit: int) -> list[str]:
        inputs = self._inputs(questions)
        output = self._model.generate(**inputs, max_new_tokens=limit)
        new = output[:, inputs["input_ids"].shape[1] :]
        return [x.strip() for x in self._processor.batch_decode(new, skip_special_tokens=True)]

    def _option_losses(self, question: Question) -> list[float]:
        if not question.choice:
            return []
        prompt, losses = self._inputs([question])["input_ids"][0].cpu().numpy(), []
        for answer in question.choice.answers:
            inputs = self._inputs([question], answer)
            ids = inputs["input_ids"][0]
            start = common_prefix(prompt, ids.cpu().numpy())
            logits = self._model(**inputs).logits[0, start - len(ids) - 1 : -1].float()
            own = F.cross_entropy(logits, ids[start:], reduction="none")
            # As far as its end-of-turn token, and not what the template writes after that.
            ends = (n for n, x in enumerate(ids[start:].tolist()) if x in self._controls.values())
            losses.append(own[: next(ends, len(own)) + 1].sum().item())
        return losses

    def _inputs(self, questions: list[Question], answer: str | None = None) -> Any:
        chats = [self._messages(each, answer) for each in questions]
        padding = (
            {"processor_kwargs": {"padding": True}} if self._with_images else {"padding": True}
        )
        inputs = self._processor.apply_chat_template(
            chats,
            tools=json.loads(questions[0].tools or "null"),
            add_generation_prompt=answer is None,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **padding,
        ).to(self._model.device)
        dtype = self._model.dtype
        return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}

    def _messages(self, question: Question, answer: str | None) -> list[dict[str, Any]]:
        images = (load_image(image.path) for image in question.row.images)
        turns = [(turn.role, turn.parts, turn.extras) for turn in question.turns]
        messages = []
        for role, parts, extras in turns + [("assistant", (answer or "",), "")] * bool(answer):
            content: list[dict[str, Any]] = []
            for number, part in enumerate(parts):
                content += [{"type": "image", "image": next(images)}] if number else []
                text = self._literal(part.strip() if len(parts) > 1 else part)
                content += [{"type": "text", "text": text}] * bool(text)
            whole = content if self._with_images else self._literal(parts[0])
            messages.append({"role": role, "content": whole, **json.loads(extras or "{}")})
        return messages

    def _literal(self, text: str) -> str:
        """Text that spells a control token must not become one."""
        return self._control.sub(lambda x: x[0][0] + ZERO_WIDTH_SPACE + x[0][1:], text)
