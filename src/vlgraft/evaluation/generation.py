"""Greedy answers from the exported model, in batches."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from vlgraft.config.pretrained import context_length
from vlgraft.console import progress
from vlgraft.data.records import ImageFile
from vlgraft.data.rows import IMAGE
from vlgraft.model.features import Features
from vlgraft.model.portable import Export
from vlgraft.model.stock import projector_of

TOKENS_PER_BATCH = 16_384  # Prompts and answers together, which bounds the key-value cache.


class Prompt(NamedTuple):
    token_ids: Sequence[int]  # With one IMAGE for each image.
    images: Sequence[ImageFile]


class Reply(NamedTuple):
    text: str
    soft_prompt: int | None  # Which one it chose, if the model has any.


def generate_answers(
    export: Export,
    tokenizer: Any,
    store: Features,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    may_pad: bool,
    label: str,
) -> list[Reply]:
    model, extra = export.model, store.num_tokens - 1
    before = export.soft_prompts.vectors.shape[1] if export.soft_prompts else 0
    lengths = [before + len(each.token_ids) + extra * len(each.images) for each in prompts]
    # Learned positions end at the model's context, so a long prompt leaves less room to answer.
    limits = [
        context_length(model.config.get_text_config(), n + max_new_tokens) - n for n in lengths
    ]
    stops = set(model.generation_config.eos_token_id)
    answers = [Reply("", None)] * len(prompts)
    with progress(None, label, "answers", len(prompts)) as bar:
        for batch in _batches(lengths, limits, may_pad):
            outputs = _generate(export, store, [prompts[i] for i in batch], limits[batch[0]])
            for index, (output, chosen) in zip(batch, outputs, strict=True):
                answer = list(itertools.takewhile(lambda token: token not in stops, output))
                text = tokenizer.decode(answer, skip_special_tokens=True).strip()
                answers[index] = Reply(text, chosen)
            bar.update(len(batch))
    return answers


def _batches(lengths: list[int], limits: list[int], may_pad: bool) -> Iterator[list[int]]:
    """Prompts of like length, and with the same room for an answer."""
    kinds = limits if may_pad else lengths
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        size = (len(batch) + 1) * (lengths[index] + limits[index])
        if batch and (size > TOKENS_PER_BATCH or kinds[index] != kinds[batch[0]]):
            yield batch
            batch = []
        batch.append(index)
    yield batch


@torch.no_grad()
def _generate(
    export: Export, store: Features, prompts: list[Prompt], max_new_tokens: int
) -> list[tuple[list[int], int | None]]:
    model, _, soft_prompts = export
    expanded = [
        torch.from_numpy(np.repeat(ids, np.where(ids == IMAGE, store.num_tokens, 1)))
        for ids in (np.array(prompt.token_ids) for prompt in prompts)
    ]
    ids, mask = (
        pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)
        for rows in (expanded, [torch.ones_like(row) for row in expanded])
    )
    generate = partial(model.generate, max_new_tokens=max_new_tokens)
    if not (store.num_tokens or soft_prompts):
        return [
            (new, None) for new in generate(ids, attention_mask=mask)[:, ids.shape[1] :].tolist()
        ]
    embeddings = model.get_input_embeddings()(ids.clamp(min=0))
    if images := [image for prompt in prompts for image in prompt.images]:
        features = store.stack(store.features(store.fetch(images)), images)
        embeddings[ids == IMAGE] = projector_of(model)(features)
    choices: list[int | None] = [None] * len(prompts)
    if soft_prompts:
        embeddings, mask, chosen = soft_prompts.prepend(
            embeddings, mask, mask.bool() & (ids != IMAGE)
        )
        choices = chosen.tolist()
    outputs = generate(inputs_embeds=embeddings, attention_mask=mask).tolist()
    return list(zip(outputs, choices, strict=True))
