"""Loads a causal language model in the form in which it will be exported.

Stock Llava turns hidden states into logits with one bare matrix. Whatever else a model does there
is folded into that matrix before training, so the model that trains is the model that ships.
"""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, BitsAndBytesConfig

from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.console import say
from vlgraft.data.template import end_token_id, load_stock_tokenizer
from vlgraft.errors import UserError, first_line
from vlgraft.model.compare import agree
from vlgraft.model.head import Head, find_head
from vlgraft.model.sharding import runnable, sharding_as_it_loads
from vlgraft.model.vocabulary import change_vocabulary, grow_vocabulary, random_model
from vlgraft.model.weights import load_frozen


class Loading(NamedTuple):
    in_fp32: bool = False  # Weights that train, or have, must not be rounded.
    in_4_bits: bool = False
    sharded: bool = False  # Over the ranks, as ZeRO-3 wants them.


def load_language_model(
    models: BaseModels,
    tokenizer: Any,
    dtype: torch.dtype,
    device: torch.device,
    loading: Loading = Loading(),  # noqa: B008
) -> tuple[Any, Head]:
    pretrained, config = models.language, models.language_config()
    with refusing_if_not_exportable(pretrained):
        if config.model_type not in CONFIG_MAPPING:
            raise ValueError("its architecture is not part of transformers")
        if config.get_text_config() is not config:
            raise ValueError("it is not a text-only model")
    if getattr(config, "quantization_config", None):
        raise UserError(f"model.language: {pretrained.source} is quantized. Choose its original.")
    dtype = torch.float32 if loading.in_fp32 else dtype
    options = _in_4_bits(dtype, device) if loading.in_4_bits else {}
    # Drawn shard by shard, random weights would depend on the number of ranks.
    shards = loading.sharded and not (models.design.from_scratch or models.own_tokenizer)
    with sharding_as_it_loads(dtype) if shards else nullcontext():
        if models.design.from_scratch:
            model = random_model(config, tokenizer, dtype)
        else:
            model = load_frozen(pretrained, AutoModelForCausalLM, dtype=dtype, **options)
            if models.own_tokenizer:
                change_vocabulary(model, load_stock_tokenizer(pretrained), tokenizer)
        with refusing_if_not_exportable(pretrained):
            grow_vocabulary(model, len(tokenizer))
    model.requires_grad_(False).to(device)
    for module in model.modules() if loading.in_4_bits else ():
        # On such CPUs, bitsandbytes would switch to a kernel that silently passes no gradient.
        module.support_avx512bf16_for_cpu = False
    with torch.no_grad(), refusing_if_not_exportable(pretrained), runnable(model, changes=True):
        _separate_end_token(model, end_token_id(tokenizer), tokenizer.eos_token_id)
        head = _make_head_bare(model) if models.vision else find_head(model)
    return model.requires_grad_(False), head


@contextmanager
def refusing_if_not_exportable(pretrained: Pretrained) -> Iterator[None]:
    """An architecture that does not fit can fail in any way at all, so every error counts."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UserError(
            f"model.language: {pretrained.source} could not be exported as a stock model. "
            f"Choose another. The cause: {first_line(error)}"
        ) from None


def _in_4_bits(dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    if not importlib.util.find_spec("bitsandbytes"):
        raise UserError("model.load_in_4bit needs bitsandbytes: install vlgraft's `qlora` extra.")
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": device}}


def _separate_end_token(model: Any, end_id: int, eos_id: int) -> None:
    """Gives an end-of-turn token that was never trained a row of its own in the head.

    In base models such rows are zero or all alike. The head is frozen, so no adapter could then
    lift that token above its twins, and generation would never stop.
    """
    head = model.get_output_embeddings().weight
    sample = head[:: max(1, len(head) // 1024)].float()
    typical = (sample - sample.mean(0)).norm(dim=1).median()
    row = head[end_id].float()
    distances = torch.cat([(chunk - row).norm(dim=1) for chunk in head.split(8192)])
    distances[end_id] = row.norm()
    if distances.min() < typical / 20:
        say("The end-of-turn token is untrained, so it starts as a variant of end-of-sequence.")
        direction = torch.randn(len(row), generator=torch.Generator().manual_seed(0))
        head[end_id] = head[eos_id] + typical * (direction / direction.norm()).to(head.device)


def _make_head_bare(model: Any) -> Head:
    if getattr(model.config, "final_logit_softcapping", None):
        say("Stock Llava does not soft-cap logits, so this model trains and ships without its cap.")
        model.config.final_logit_softcapping = None
    token_ids = torch.arange(4, device=model.device)[None]
    expected, scale = model(token_ids, use_cache=False).logits, find_head(model).scale
    layer = model.get_output_embeddings()
    if layer.bias is not None:
        _fold_bias(model, layer)
    if scale != 1:
        layer.weight = nn.Parameter(layer.weight * scale)
    if not agree(layer(model.base_model(token_ids, use_cache=False)[0]), expected, model.dtype):
        raise ValueError("its head is more than one matrix")
    return Head(layer.weight)


def _fold_bias(model: Any, head: nn.Linear) -> None:
    """Moves the head's bias into its matrix, by way of the final LayerNorm.

    The norm's gain and shift go into the head. A new shift of 1 then makes the mean of every
    hidden state 1, so adding b / width to each column of the head adds b to the logits.
    """
    norms = [child for child in model.base_model.children() if isinstance(child, nn.LayerNorm)]
    if norms and norms[-1].bias is not None:
        norm, weight = norms[-1], head.weight.float()
        bias = head.bias + weight @ norm.bias.float()
        weight = weight * norm.weight
        weight += (bias - weight.sum(1))[:, None] / head.in_features
        head.weight = nn.Parameter(weight.to(head.weight.dtype))
        norm.weight.fill_(1)
        norm.bias.fill_(1)
    head.register_parameter("bias", None)
