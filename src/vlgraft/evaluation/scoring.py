"""Held-out loss, and answers with true and with shuffled images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset

from vlgraft.config.schema import Settings
from vlgraft.console import progress, say
from vlgraft.data.records import ImageFile
from vlgraft.data.rows import IMAGE, Row, longest_input, read_rows
from vlgraft.evaluation.generation import Prompt, generate_answers
from vlgraft.evaluation.metrics import exact_match
from vlgraft.model.batches import load_batches, summed_loss
from vlgraft.model.device import local_device
from vlgraft.model.features import Features, feature_store
from vlgraft.model.head import Head, find_head
from vlgraft.model.packed import PackedModel
from vlgraft.model.stock import decoder_of, is_llava, load_export
from vlgraft.model.vision import Encoder

ROWS_PER_STEP = 64


class Evaluation(NamedTuple):
    scores: dict[str, float | None]
    predictions: list[dict[str, Any]]  # One for each assistant turn.


def evaluate_export(
    folder: Path, dataset: Dataset, settings: Settings, feature_cache: Path
) -> Evaluation:
    """Every assistant turn is a question, asked after the true earlier turns."""
    model, processor = load_export(folder, local_device(), settings.model.trust_remote_code)
    if is_llava(model.config):
        tower, layer = model.model.vision_tower, model.config.vision_feature_layer
        encoder, tokenizer = Encoder(tower, processor.image_processor, layer), processor.tokenizer
        projector, head = model.model.multi_modal_projector, Head(model.lm_head.weight)
    else:
        encoder, tokenizer, projector, head = None, processor, None, find_head(model)
    store = feature_store(encoder, feature_cache, settings.hardware.feature_cache_gb)
    decoder = decoder_of(model)
    attention = decoder.config._attn_implementation
    packed = PackedModel(projector, decoder, head, longest_input(dataset))
    loss = _held_out_loss(packed, dataset, store)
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

    def ask(questions: Sequence[Prompt], label: str) -> list[str]:
        # What leaks between the rows of a pack may leak from padding too.
        may_pad = packed.shares_packs
        return generate_answers(model, tokenizer, store, questions, limit, may_pad, label)

    answers = ask(prompts, "Answering") if turns else []
    shuffled: Sequence[str | None] = [None] * len(turns)
    shuffled_score = None
    if swap := swapped_images(rows, settings.seed):
        swapped = [Prompt(ids, [swap[image.digest] for image in own]) for ids, own in prompts]
        shuffled = wrong_image_answers = ask(swapped, "Answering, images shuffled")
        shuffled_score = exact_match(wrong_image_answers, references)

    scores = {
        "loss": loss,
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
    return Evaluation(scores, predictions)


def swapped_images(rows: Sequence[Row], seed: int) -> dict[str, ImageFile]:
    """Gives each image's digest another image. Empty if there is no other to give."""
    images = list({image.digest: image for row in rows for image in row.images}.values())
    if len(images) < 2:
        return {}
    cycle = [images[index] for index in np.random.default_rng(seed).permutation(len(images))]
    return {image.digest: cycle[index - 1] for index, image in enumerate(cycle)}


def _held_out_loss(model: PackedModel, dataset: Dataset, store: Features) -> float:
    """The mean over all targets."""
    order = np.argsort(dataset.data["image_group"].to_numpy(), kind="stable")
    steps = np.split(order, range(ROWS_PER_STEP, len(order), ROWS_PER_STEP))
    batches = load_batches(dataset, steps, model.dense_shape(), store)
    total, num_targets = summed_loss(
        model, progress(batches, "Held-out loss", "batches", len(steps))
    )
    return total / num_targets
