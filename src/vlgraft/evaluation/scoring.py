"""Held-out loss, and answers with true and with shuffled images."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset

from vlgraft.config.methods import PromptLoss
from vlgraft.config.schema import Settings
from vlgraft.console import progress, say
from vlgraft.data.records import ImageFile
from vlgraft.data.rows import IMAGE, Row, longest_input, read_rows
from vlgraft.evaluation.generation import Prompt, Reply, generate_answers
from vlgraft.evaluation.metrics import bits_per_byte, exact_match
from vlgraft.model.batches import Loader, summed_loss
from vlgraft.model.device import local_device
from vlgraft.model.features import Features, feature_store
from vlgraft.model.head import Head, find_head
from vlgraft.model.packed import PackedModel
from vlgraft.model.portable import decoder_of, is_llava
from vlgraft.model.prompted import packed_model
from vlgraft.model.stock import encoder_of, load_export, projector_of

ROWS_PER_STEP = 64


class Evaluation(NamedTuple):
    scores: dict[str, float | None]
    predictions: list[dict[str, Any]]  # One for each assistant turn.


def evaluate_export(
    folder: Path, dataset: Dataset, settings: Settings, feature_cache: Path
) -> Evaluation:
    """Every assistant turn is a question, asked after the true earlier turns."""
    export = load_export(folder, local_device(), settings.model.trust_remote_code)
    model, processor, soft_prompts = export
    if is_llava(model.config):
        encoder, tokenizer = encoder_of(export), processor.tokenizer
        projector, head = projector_of(model), Head(model.lm_head.weight)
    else:
        encoder, tokenizer, projector, head = None, processor, None, find_head(model)
    store = feature_store(encoder, feature_cache, settings.hardware.feature_cache_gb)
    decoder = decoder_of(model)
    attention = decoder.config._attn_implementation
    longest = longest_input(dataset) + (soft_prompts.vectors.shape[1] if soft_prompts else 0)
    packed = packed_model(soft_prompts, PromptLoss(), projector, decoder, head, longest)
    total_loss, num_targets = _held_out_loss(packed, dataset, store)
    decoder.set_attn_implementation(attention)

    rows = read_rows(dataset, range(len(dataset)))
    # A window of a document has no answer to compare.
    turns = [(row, answer) for row in rows for answer in row.answers if answer.reference]
    references = [answer.references or [answer.reference] for _, answer in turns]
    prompts = []
    for row, answer in turns:
        token_ids = row.sequences[answer.sequence][: answer.start]
        prompts.append(Prompt(token_ids, row.images[: token_ids.count(IMAGE)]))

    limit = settings.evaluate.max_new_tokens
    if num_long := sum(answer.end - answer.start - 1 > limit for _, answer in turns):
        say(f"{num_long} references exceed evaluate.max_new_tokens ({limit}) and cannot match.")

    def ask(questions: Sequence[Prompt], label: str) -> list[Reply]:
        # What leaks between the rows of a pack may leak from padding too.
        may_pad = packed.shares_packs
        return generate_answers(export, tokenizer, store, questions, limit, may_pad, label)

    replies = ask(prompts, "Answering") if turns else []
    answers = [reply.text for reply in replies]
    shuffled: Sequence[str | None] = [None] * len(turns)
    shuffled_score = None
    if swap := swapped_images(rows, settings.seed):
        swapped = [Prompt(ids, [swap[image.digest] for image in own]) for ids, own in prompts]
        shuffled = wrong_image_answers = [
            x.text for x in ask(swapped, "Answering, images shuffled")
        ]
        shuffled_score = exact_match(wrong_image_answers, references)

    scores = {
        "loss": total_loss / num_targets,
        "bits_per_byte": bits_per_byte(total_loss, _target_texts(rows, tokenizer)),
        "exact_match": exact_match(answers, references) if turns else None,
        "exact_match_shuffled_images": shuffled_score,
        "questions": len(turns),
        "images": len({image.digest for row in rows for image in row.images}),
    }
    predictions = [
        {
            "row": row.source_row,
            "images": [image.path for image in prompt.images],
            "question": answer.question,
            "reference": answer.reference,
            "references": answer.references or [answer.reference],
            "prediction": own,
            "prediction_shuffled_images": other,
        }
        for (row, answer), prompt, own, other in zip(turns, prompts, answers, shuffled, strict=True)
    ]
    if soft_prompts and replies:
        choices = [reply.soft_prompt for reply in replies]
        for number in range(len(soft_prompts.vectors)):
            scores[f"soft_prompt_{number}_share"] = choices.count(number) / len(choices)
        predictions = [x | {"soft_prompt": y} for x, y in zip(predictions, choices, strict=True)]
    return Evaluation(scores, predictions)


def swapped_images(rows: Sequence[Row], seed: int) -> dict[str, ImageFile]:
    """Gives each image's digest another image. Empty if there is no other to give."""
    images = list({image.digest: image for row in rows for image in row.images}.values())
    if len(images) < 2:
        return {}
    cycle = [images[index] for index in np.random.default_rng(seed).permutation(len(images))]
    return {image.digest: cycle[index - 1] for index, image in enumerate(cycle)}


def _target_texts(rows: Sequence[Row], tokenizer: Any) -> Iterator[str]:
    """A document's windows are joined first, as one may end inside a character."""
    for _, windows in groupby(rows, lambda row: row.source_row):
        spans = (row.sequences[x.sequence][x.start : x.end] for row in windows for x in row.answers)
        yield tokenizer.decode(list(chain.from_iterable(spans)), skip_special_tokens=True)


def _held_out_loss(model: PackedModel, dataset: Dataset, store: Features) -> tuple[float, int]:
    """The sum over all targets, and their number."""
    order = np.argsort(dataset.data["image_group"].to_numpy(), kind="stable")
    steps = np.split(order, range(ROWS_PER_STEP, len(order), ROWS_PER_STEP))
    batches = Loader(dataset, model.dense_shape(), store).batches(steps)
    return summed_loss(model, progress(batches, "Held-out loss", "batches", len(steps)))
