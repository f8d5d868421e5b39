"""Greedy answers from the exported model, in batches."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from vlgraft.config.pretrained import context_length
from vlgraft.console import progress
from vlgraft.data.records import ImageFile
from vlgraft.data.rows import IMAGE
from vlgraft.model.features import Features

TOKENS_PER_BATCH = 16_384  # Prompts and answers together, which bounds the key-value cache.


class Prompt(NamedTuple):
    token_ids: Sequence[int]  # With one IMAGE for each image.
    images: Sequence[ImageFile]


def generate_answers(
    model: Any,
    tokenizer: Any,
    store: Features,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    may_pad: bool,
    label: str,
) -> list[str]:
    extra = store.num_tokens - 1
    lengths = [len(prompt.token_ids) + extra * len(prompt.images) for prompt in prompts]
    # Learned positions end at the model's context, so a long prompt leaves less room to answer.
    limits = [
        context_length(model.config.get_text_config(), n + max_new_tokens) - n for n in lengths
    ]
    stops = set(model.generation_config.eos_token_id)
    answers = [""] * len(prompts)
    with progress(None, label, "answers", len(prompts)) as bar:
        for batch in _batches(lengths, limits, may_pad):
            outputs = _generate(model, store, [prompts[i] for i in batch], limits[batch[0]])
            for index, output in zip(batch, outputs, strict=True):
                answer = list(itertools.takewhile(lambda token: token not in stops, output))
                answers[index] = tokenizer.decode(answer, skip_special_tokens=True).strip()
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
    model: Any, store: Features, prompts: list[Prompt], max_new_tokens: int
) -> list[list[int]]:
    expanded = [
        torch.from_numpy(np.repeat(ids, np.where(ids == IMAGE, store.num_tokens, 1)))
        for ids in (np.array(prompt.token_ids) for prompt in prompts)
    ]
    ids, mask = (
        pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)
        for rows in (expanded, [torch.ones_like(row) for row in expanded])
    )
    options = {"attention_mask": mask, "max_new_tokens": max_new_tokens}
    if not store.num_tokens:
        return model.generate(ids, **options)[:, ids.shape[1] :].tolist()
    images = [image for prompt in prompts for image in prompt.images]
    features = store.stack(store.features(store.fetch(images)), images)
    embeddings = model.get_input_embeddings()(ids.clamp(min=0))
    embeddings[ids == IMAGE] = model.model.multi_modal_projector(features)
    return model.generate(inputs_embeds=embeddings, **options).tolist()
