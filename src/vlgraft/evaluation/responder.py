"""One of our own models, ready to give the loss of rows and its own answers to their prompts."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vlgraft.config.methods import PromptLoss
from vlgraft.config.pretrained import context_length
from vlgraft.console import progress
from vlgraft.data.encode import RowEncoder
from vlgraft.data.rows import IMAGE, Row, prompt_ids
from vlgraft.evaluation.questions import prompt_key
from vlgraft.model.batches import Batch, Loader
from vlgraft.model.decoding import Decoding, Draft, places_that_fit
from vlgraft.model.device import computing_in
from vlgraft.model.features import Features, feature_store
from vlgraft.model.graft import Graft
from vlgraft.model.head import Head, find_head
from vlgraft.model.packed import PackedModel
from vlgraft.model.portable import Export, decoder_of, is_llava
from vlgraft.model.prompted import packed_model
from vlgraft.model.stock import encoder_of, greedy_config, projector_of

PACK_LENGTH = 4096  # Longer than in training, as nothing is kept for a backward pass.
ROWS_PER_BATCH, MOST_ROWS_PER_BATCH = 64, 512  # The second cuts even the rows of one image.
UNPACKED_TOKENS_PER_BATCH = 16_384  # Prompts and answers together, which bounds the cache.


class Reply(NamedTuple):
    loss: float  # Summed over the row's targets.
    text: str | None
    soft_prompt: int | None  # Which one it chose, if the model has any.


class Cache(NamedTuple):
    """Of encoded images."""

    folder: Path
    budget_gb: float


class Responder:
    def __init__(self, packed: PackedModel, model: Any, tokenizer: Any, store: Features) -> None:
        """`model` is the stock one around the same decoder."""
        self._packed, self._model, self._tokenizer, self._store = packed, model, tokenizer, store
        self._stops = set(model.generation_config.eos_token_id)
        self._context = context_length(packed.decoder.config, 2**31) - packed.prompt_length

    @classmethod
    def of_export(cls, export: Export, longest: int, cache: Cache) -> "Responder":
        """`longest` is the most tokens that a prompt and its answer will have."""
        model, processor, soft_prompts = export
        if is_llava(model.config):
            encoder, tokenizer = encoder_of(export), processor.tokenizer
            projector, head = projector_of(model), Head(model.lm_head.weight)
        else:
            encoder, tokenizer, projector, head = None, processor, None, find_head(model)
        decoder = decoder_of(model)
        longest = context_length(decoder.config, longest)
        packed = packed_model(soft_prompts, PromptLoss(), projector, decoder, head, longest)
        return cls(packed, model, tokenizer, feature_store(encoder, *cache))

    @classmethod
    def of_graft(cls, graft: Graft, longest: int, cache: Cache) -> "Responder":
        graft.language.generation_config = greedy_config(graft)
        packed = graft.packed(context_length(graft.language.config, longest))
        return cls(packed, graft.language, graft.tokenizer, feature_store(graft.encoder(), *cache))

    @cached_property
    def row_encoder(self) -> RowEncoder:
        return RowEncoder(self._tokenizer, self._store.num_tokens, self._context)

    @torch.no_grad()
    def reply(self, rows: Sequence[Row], limits: Sequence[int], label: str) -> list[Reply]:
        """Each row has one answer. `limits` are the most tokens to generate: 0 for none."""
        model, keys = self._packed, [prompt_key(row) for row in rows]
        lengths = [len(ids) + len(images) * (self._store.num_tokens - 1) for images, ids in keys]
        # Learned positions end at the model's context, so a long prompt leaves less room to answer.
        limits = [min(x, self._context - length) for x, length in zip(limits, lengths, strict=True)]
        wanted = list(zip(keys, limits, strict=True))
        askers = {each: index for index, each in enumerate(wanted) if each[1]}  # Each prompt once.
        drafts = {index: Draft(limits[index], []) for index in askers.values()}
        decoding = None
        if drafts and model.shares_packs:
            longest = model.prompt_length + max(lengths[x] + limits[x] for x in drafts)
            decoding = Decoding(
                model, self._stops, min(len(drafts), places_that_fit(model, longest))
            )

        groups = list(_groups(keys, drafts, decoding.num_places if decoding else len(rows)))
        loader = Loader(None, model.dense_shape(PACK_LENGTH), self._store)
        batches = loader.batches_of([rows[index] for index in group] for group in groups)
        losses, copies = np.zeros(len(rows)), np.zeros(len(rows), int)
        with progress(None, label, "rows", len(rows)) as bar:
            for group, batch in zip(groups, batches, strict=True):
                own = {row: drafts[index] for row, index in enumerate(group) if index in drafts}
                losses[group] = self._losses(batch, own, decoding)
                copies[group] = model.chosen_copies(batch.packs[0][0]).tolist()
                bar.update(len(group))
            if decoding:
                decoding.finish()
            else:
                self._generate_unpacked([(lengths[x], rows[x], drafts[x]) for x in drafts])
        texts = {each: self._text(drafts[index].tokens) for each, index in askers.items()}
        return [
            Reply(loss, texts.get(each), copy if model.prompt_length else None)
            for loss, each, copy in zip(losses.tolist(), wanted, copies.tolist(), strict=True)
        ]

    def _losses(self, batch: Batch, drafts: dict[int, Draft], decoding: Decoding | None) -> Any:
        """The same pass gives each reference's loss, and begins the model's own answer."""
        model, sums = self._packed, []
        for pack, features in batch.packs:
            if decoding:
                own = {x: drafts[x] for x in np.unique(pack.target_rows).tolist() if x in drafts}
                states = decoding.start(pack, features, own)
            else:
                states = model.target_states(pack, features)
            sums.append(model.summed_losses(pack, states))
        return torch.stack(sums).sum(0).tolist()

    def _generate_unpacked(self, work: list[tuple[int, Row, Draft]]) -> None:
        """For a model that leaks between the rows of a pack. Padding might too, so it has none."""

        def kind(each: tuple[int, Row, Draft]) -> tuple[int, int]:
            return each[0], each[2].limit

        for (length, limit), run in groupby(sorted(work, key=kind), kind):
            alike, size = list(run), max(1, UNPACKED_TOKENS_PER_BATCH // (length + limit))
            for start in range(0, len(alike), size):
                _, rows, drafts = zip(*alike[start : start + size], strict=True)
                embeddings = self._embedded_prompts(rows)
                mask = embeddings.new_ones(embeddings.shape[:2], dtype=torch.long)
                with computing_in(self._packed.dtype, mask.device):
                    outputs = self._model.generate(
                        inputs_embeds=embeddings, attention_mask=mask, max_new_tokens=limit
                    )
                for draft, output in zip(drafts, outputs.tolist(), strict=True):
                    draft.tokens.extend(takewhile(lambda token: token not in self._stops, output))

    def _embedded_prompts(self, rows: Sequence[Row]) -> torch.Tensor:
        model, store = self._packed, self._store
        prompts = [prompt_ids(row, store.num_tokens) for row in rows]
        ids = torch.from_numpy(np.stack(prompts)).to(model.decoder.device)
        embeddings = model.decoder.get_input_embeddings()(ids.clamp(min=0))
        if (images := [image for row in rows for image in row.images]) and model.projector:
            features = store.stack(store.features(store.fetch(images)), images)
            with computing_in(model.dtype, ids.device):
                embeddings[ids == IMAGE] = model.projector(features).to(embeddings.dtype)
        if soft_prompts := getattr(model, "soft_prompts", None):
            embeddings, *_ = soft_prompts.prepend(embeddings, torch.ones_like(ids), ids != IMAGE)
        return embeddings

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True).strip()


def _groups(keys: list[Any], drafts: dict[int, Draft], num_places: int) -> Iterator[list[int]]:
    """Rows to pack together: all those of an image, unless their answers outnumber the places."""
    group: list[int] = []
    order, num_drafts = sorted(range(len(keys)), key=keys.__getitem__), 0
    for _, run in groupby(order, lambda index: keys[index][0] or keys[index]):
        own = list(run)
        is_full = num_drafts + sum(index in drafts for index in own) > num_places
        for index in own:
            is_new = index == own[0] and (is_full or len(group) >= ROWS_PER_BATCH)
            is_over = (
                num_drafts + (index in drafts) > num_places or len(group) == MOST_ROWS_PER_BATCH
            )
            if group and (is_new or is_over):
                yield group
                group, num_drafts = [], 0
            group.append(index)
            num_drafts += index in drafts
    if group:
        yield group
