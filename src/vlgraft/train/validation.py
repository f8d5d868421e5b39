"""Loss and a few answers on rows that are held back. It leaves training as it found it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from vlgraft.data.packs import Pack
from vlgraft.data.records import IMAGE_PLACEHOLDER
from vlgraft.data.rows import IMAGE, Answer, Row, longest_input, read_rows
from vlgraft.data.template import end_token_id
from vlgraft.model.batches import Loader, summed_loss
from vlgraft.model.head import Head
from vlgraft.model.loss import predicted_tokens
from vlgraft.train.progress import Sample
from vlgraft.train.ranks import summed

SAMPLE_TOKENS = 32


def mean_loss(engine: Any, loader: Loader, rows: np.ndarray, batch_size: int) -> float:
    """Over all the targets of those rows."""
    steps = np.split(rows, range(batch_size, len(rows), batch_size))
    with _evaluating(engine):
        total, num_targets = summed_loss(engine, loader.batches(steps))
    return summed(total)[0] / num_targets


def sample_answers(
    engine: Any, loader: Loader, indices: np.ndarray, tokenizer: Any
) -> list[Sample]:
    """Greedy ones, through the engine, so that they work however the model is sharded.

    Each pass predicts every token of a draft from those before it. A draft that comes back
    unchanged is the greedy answer, and one that starts as the reference often takes few passes.
    """
    if not len(indices):
        return []
    longest = longest_input(loader.dataset) + 1
    ends = {end_token_id(tokenizer), tokenizer.eos_token_id}
    rows = read_rows(loader.dataset, indices)
    prompts, references = zip(*map(_first_exchange, rows), strict=True)
    drafts = []
    for prompt, reference in zip(prompts, references, strict=True):
        room = longest - len(prompt) - prompt.count(IMAGE) * (loader.store.num_tokens - 1)
        drafts.append((reference * SAMPLE_TOKENS)[: min(room, SAMPLE_TOKENS)])

    def answers() -> list[list[int]]:
        stops = [next((i for i, x in enumerate(each) if x in ends), len(each)) for each in drafts]
        return [draft[:stop] for draft, stop in zip(drafts, stops, strict=True)]

    for _ in range(SAMPLE_TOKENS):
        before = answers()
        drafts = _predict(engine, loader, list(map(_with_draft, rows, prompts, drafts)))
        if answers() == before:
            break

    def text(ids: Sequence[int], is_prompt: bool = False) -> str:
        image = tokenizer.convert_tokens_to_ids(IMAGE_PLACEHOLDER)
        ids = [image if each == IMAGE else each for each in ids]
        return tokenizer.decode(ids, skip_special_tokens=not is_prompt)

    return [
        Sample(text(prompt, is_prompt=True), text(reference), text(answer))
        for prompt, reference, answer in zip(prompts, references, answers(), strict=True)
    ]


def _first_exchange(row: Row) -> tuple[list[int], list[int]]:
    answer = next(each for each in row.answers if not each.is_context)
    ids = list(row.sequences[answer.sequence][: answer.end])
    # A document's window has no prompt, so it is given its own beginning.
    start = answer.start if answer.start > 1 else min(len(ids) // 2, SAMPLE_TOKENS)
    return ids[:start], ids[start:]


def _with_draft(row: Row, prompt: list[int], draft: list[int]) -> Row:
    answer, images = Answer(0, len(prompt), len(prompt + draft)), row.images[: prompt.count(IMAGE)]
    return replace(row, sequences=[prompt + draft], answers=[answer], images=images)


@torch.no_grad()
def _predict(engine: Any, loader: Loader, rows: list[Row]) -> list[list[int]]:
    """The likeliest token at each target of each row, on every rank."""
    table = np.zeros((len(rows), SAMPLE_TOKENS))

    def likeliest(pack: Pack, states: Tensor, head: Head) -> Tensor:
        tokens = predicted_tokens(states, head)
        for row in np.unique(pack.target_rows):
            own = tokens.cpu().numpy()[pack.target_rows == row]
            table[row, : len(own)] = own
        return tokens

    with _evaluating(engine):
        for pack, features in loader.batch(rows).packs:
            engine(pack, features, likeliest)
    whole = np.array(summed(*table.ravel()), int).reshape(table.shape).tolist()
    return [tokens[: row.num_targets] for tokens, row in zip(whole, rows, strict=True)]


@contextmanager
def _evaluating(engine: Any) -> Iterator[None]:
    engine.eval()
    try:
        yield
    finally:
        engine.train()
