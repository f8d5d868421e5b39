"""Greedy answers that go on from a pack, so that a prefix is computed once for all its rows.

Each answer under way has a place in one key-value cache, which is indexed by depth. A finished
answer gives up its place at once, and the rows of the next pack fill it.
"""

from collections.abc import Collection, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from vlgraft.data.packs import Pack
from vlgraft.launch import num_ranks
from vlgraft.model.attention import Blocks, MaskFunction, additive, run_decoder
from vlgraft.model.device import computing_in
from vlgraft.model.loss import predicted_tokens
from vlgraft.model.packed import PackedModel
from vlgraft.model.weights import layer_stack

MOST_PLACES = {"cpu": 128, "cuda": 1024}  # Past these, a step's time grows with its rows.
DEPTHS_AT_A_TIME = 32  # The cache grows as answers do, since few reach their limit.


class Draft(NamedTuple):
    """An answer under way."""

    limit: int
    tokens: list[int]  # Filled in as it is decoded. The stop token is left out.


class Decoding:
    def __init__(self, model: PackedModel, stops: Collection[int], num_places: int) -> None:
        self._model, self._stops, self.num_places = model, stops, num_places
        self._device = model.decoder.device
        self._cache: list[Tensor] = []  # Keys and values: [places, key heads, depths, head width].
        self._drafts: list[Draft] = []
        self._depths: list[int] = []  # Where the last token of each draft goes.

    def start(self, pack: Pack, features: Tensor, drafts: dict[int, Draft]) -> Tensor:
        """Runs the pack, begins the drafts of some of its rows, and returns its target states."""
        if not drafts:
            return self._model.target_states(pack, features)
        while len(self._drafts) + len(drafts) > self.num_places:
            self._step()
        # A row's first target is predicted by the last token of its prompt.
        firsts = [int(np.argmax(pack.target_rows == row)) for row in drafts]
        paths = [np.flatnonzero(pack.visible_until[: x + 1] > x) for x in pack.target_slots[firsts]]
        depths = [len(path) for path in paths]
        slots = self._tensor(np.stack([np.pad(x, (0, max(depths) - len(x))) for x in paths]))
        copies = self._model.chosen_copies(pack)[list(drafts), None]
        places, calls = slice(len(self._drafts), len(self._drafts) + len(drafts)), count()

        def keep(states: Tensor) -> None:
            kept = states.transpose(1, 2)[copies, slots].transpose(1, 2)
            self._store(next(calls), states, max(depths))[places, :, : max(depths)] = kept

        states = self._model.target_states(pack, features, keep)
        self._drafts += drafts.values()
        self._depths += depths
        self._extend(states[firsts], places.start)
        return states

    def finish(self) -> None:
        while self._drafts:
            self._step()

    def _step(self) -> None:
        decoder, length, calls = self._model.decoder, max(self._depths) + 1, count()
        depths = self._tensor(self._depths)
        places, known = self._tensor(range(len(depths))), self._tensor(range(length))

        def gather(states: Tensor) -> Tensor:
            store = self._store(next(calls), states, length)
            store[places, :, depths] = states[:, :, 0]
            return store[: len(places), :, :length]

        def mask(mask_function: MaskFunction, dtype: torch.dtype) -> Blocks:
            own = mask_function(known[0], known[0], depths[:, None], known[None])
            return Blocks(
                [additive(own & (known <= depths[:, None]), dtype)[:, None, None]], gather
            )

        last_tokens = self._tensor([draft.tokens[-1] for draft in self._drafts])
        with computing_in(self._model.dtype, self._device):
            embeddings = decoder.get_input_embeddings()(last_tokens[:, None])
            states = run_decoder(decoder, embeddings, depths[:, None], mask)
        self._depths = [depth + 1 for depth in self._depths]
        self._extend(states[:, 0], 0)

    def _extend(self, states: Tensor, first_place: int) -> None:
        """Gives the drafts from that place on their next token, and retires those that end."""
        ended = set()
        tokens = predicted_tokens(states, self._model.head).tolist()
        for place, token in enumerate(tokens, start=first_place):
            draft = self._drafts[place]
            if token not in self._stops:
                draft.tokens.append(token)
            if token in self._stops or len(draft.tokens) == draft.limit:
                ended.add(place)
        # The last drafts move into the gaps, so that the places in use stay side by side.
        num_left = len(self._drafts) - len(ended)
        gaps = [place for place in sorted(ended) if place < num_left]
        movers = [place for place in range(num_left, len(self._drafts)) if place not in ended]
        for gap, mover in zip(gaps, movers, strict=True):
            self._drafts[gap], self._depths[gap] = self._drafts[mover], self._depths[mover]
        if gaps:
            targets, sources = self._tensor(gaps), self._tensor(movers)
            for store in self._cache:
                store[targets] = store[sources]
        del self._drafts[num_left:], self._depths[num_left:]

    def _store(self, number: int, like: Tensor, num_depths: int) -> Tensor:
        """Zeros fill it: a mask hides what lies past a row's depth only if that is finite."""
        if number == len(self._cache):
            self._cache.append(like.new_zeros(self.num_places, like.shape[1], 0, like.shape[3]))
        if (missing := num_depths - self._cache[number].shape[2]) > 0:
            self._cache[number] = F.pad(self._cache[number], (0, 0, 0, missing + DEPTHS_AT_A_TIME))
        return self._cache[number]

    def _tensor(self, numbers: Sequence[int] | np.ndarray) -> Tensor:
        return torch.as_tensor(numbers, device=self._device)


def places_that_fit(model: PackedModel, longest: int) -> int:
    """How many answers to have under way, if each and its prompt may reach `longest` tokens."""
    config: Any = model.decoder.config
    num_heads, device = config.num_attention_heads, model.decoder.device
    width = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    width *= getattr(config, "num_key_value_heads", None) or num_heads
    size = 2 * len(layer_stack(model.decoder)) * width * model.dtype.itemsize * longest
    if device.type == "cuda":
        torch.cuda.empty_cache()  # An earlier cache still counts as used.
        budget = torch.cuda.mem_get_info()[0] / 2
    else:
        budget = psutil.virtual_memory().available / 3 / num_ranks()
    return max(1, min(MOST_PLACES[device.type], int(budget / size)))
