"""Selective prompt tuning: every answer is run under every soft prompt, and learns to choose."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlgraft.config.methods import PromptLoss
from vlgraft.data.exchanges import Exchanges
from vlgraft.data.packs import Pack
from vlgraft.model.attention import Observer
from vlgraft.model.packed import Losses, PackedModel, Pick
from vlgraft.model.portable import SoftPrompts


class PromptedPackedModel(PackedModel):
    def __init__(self, soft_prompts: SoftPrompts, settings: PromptLoss, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.soft_prompts, self._settings = soft_prompts, settings
        # As this module's own, ZeRO-3 gathers them for the whole pass.
        self.vectors = soft_prompts.vectors
        self.num_copies, self.prompt_length, _ = soft_prompts.vectors.shape

    def forward(self, pack: Pack, features: Tensor, pick: Pick | None = None) -> Losses:
        """While learning, a row's loss is its mean over the prompts. Else, under its choices."""
        exchanges = pack.exchanges
        assert exchanges
        extra: Tensor | float = 0.0
        if self.is_learning and self.num_copies > 1:
            scores, states = self._scores(exchanges), self._all_states(pack, features)
            each = torch.stack([self.summed_losses(pack, copy) for copy in states], dim=1)
            losses, extra = each.mean(1), self._extra_terms(pack, exchanges, states, scores, each)
        else:
            losses = self.summed_losses(pack, self.target_states(pack, features), pick)
        owners = self._tensor(exchanges.owners)
        return Losses(losses.new_zeros(exchanges.num_owners).index_add(0, owners, losses), extra)

    def target_states(
        self, pack: Pack, features: Tensor, observe: Observer | None = None
    ) -> Tensor:
        chosen = self.chosen_copies(pack)[self._tensor(pack.target_rows)]
        states = self._all_states(pack, features, observe)
        return states[chosen, torch.arange(len(chosen), device=chosen.device)]

    def chosen_copies(self, pack: Pack) -> Tensor:
        assert pack.exchanges
        return self._scores(pack.exchanges).argmax(1)

    def _copies(self, embeddings: Tensor, positions: Tensor) -> Tensor:
        prompts = self.vectors[:, positions.clamp(max=self.prompt_length - 1)].to(embeddings.dtype)
        return torch.where((positions < self.prompt_length)[:, None], prompts, embeddings)

    def _scores(self, exchanges: Exchanges) -> Tensor:
        """[exchanges, prompts], for the whole step."""
        table = self.decoder.get_input_embeddings()(self._tensor(exchanges.token_ids)).float()
        contexts, starts = map(self._tensor, (exchanges.contexts, exchanges.context_starts))
        return self.soft_prompts(F.embedding_bag(contexts, table, starts, mode="mean"))

    def _extra_terms(
        self, pack: Pack, exchanges: Exchanges, states: Tensor, scores: Tensor, losses: Tensor
    ) -> Tensor:
        """This pack's share of the selection, fusion and contrastive terms."""
        settings, owners = self._settings, self._tensor(pack.target_rows)
        here = owners.unique()
        means = (losses.detach() / self._tensor(exchanges.num_targets)[:, None])[here]
        wanted = (settings.noise * torch.randn_like(means) - means).softmax(1)
        selection = F.kl_div(scores[here].log_softmax(1), wanted, reduction="sum") / len(scores)

        # The head is linear, so a blend of states gives that blend of logits.
        blend = (scores[owners].T[..., None] * states).sum(0)
        fusion = self.summed_losses(pack, blend).sum() / int(exchanges.num_targets.sum())

        terms = settings.selective_weight * selection + fusion
        if settings.contrastive_weight and len(scores) > 1:
            cosines = F.cosine_similarity(scores[here, None], scores[None], dim=2)
            alike = self._tensor(exchanges.are_alike)[here]
            pairs = torch.where(alike, 1 - cosines, cosines.clamp(min=0))  # 0 with itself.
            terms += settings.contrastive_weight * pairs.sum() / (len(scores) * (len(scores) - 1))
        return terms


def packed_model(
    soft_prompts: SoftPrompts | None, settings: PromptLoss, *arguments: Any
) -> PackedModel:
    """The `arguments` are those of `PackedModel`."""
    if soft_prompts:
        return PromptedPackedModel(soft_prompts, settings, *arguments)
    return PackedModel(*arguments)
