"""Fits a language model's embeddings and head to its tokenizer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from vlgraft.model.sharding import gathered

VOCABULARY_MULTIPLE = 64  # Tensor cores slow down severalfold on an odd-sized head.


def random_model(config: Any, tokenizer: Any, dtype: torch.dtype) -> Any:
    config.update(_special_ids(tokenizer) | {"vocab_size": _padded(len(tokenizer))})
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def grow_vocabulary(model: Any, num_tokens: int) -> None:
    """New rows get the mean of the old ones, so their logits are never the highest."""
    old_size = model.get_input_embeddings().num_embeddings
    if num_tokens <= old_size:
        return
    model.resize_token_embeddings(_padded(num_tokens), mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        with gathered(layer.parameters(), changes=True):
            for table in layer.parameters():
                table[old_size:] = table[:old_size].mean(0, dtype=torch.float32)


@torch.no_grad()
def change_vocabulary(model: Any, old: Any, new: Any) -> None:
    """Each token starts as the mean of the old tokens that spelt it."""
    known = old.get_vocab() | {new.eos_token: old.eos_token_id}
    spellings = [
        [known[token]]
        if token in known
        else old.encode(new.decode([number]), add_special_tokens=False) or [old.eos_token_id]
        for number, token in enumerate(new.convert_ids_to_tokens(range(len(new))))
    ]
    pieces = torch.tensor([piece for each in spellings for piece in each], device=model.device)
    starts = torch.tensor([0, *map(len, spellings[:-1])], device=model.device).cumsum(0)

    def tables() -> list[torch.Tensor]:
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        return [table for layer in layers for table in layer.parameters()]

    means = [F.embedding_bag(pieces, x.float().view(len(x), -1), starts) for x in tables()]
    for config in (model.config, model.generation_config):
        vars(config).update(_special_ids(new))
    model.get_input_embeddings().padding_idx = None
    model.resize_token_embeddings(len(new), mean_resizing=False)
    for table, mean in zip(tables(), means, strict=True):
        table.copy_(mean.view_as(table))


def _special_ids(tokenizer: Any) -> dict[str, int | None]:
    """A padding id would keep that token's embedding at 0."""
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return ids | {"pad_token_id": None}


def _padded(num_tokens: int) -> int:
    return math.ceil(num_tokens / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
